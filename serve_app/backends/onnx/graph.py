"""An ONNX graph's inputs and outputs."""

from typing import Any

from serve_app.backends.graph import GraphTensor

_DATATYPES = {
    "tensor(bool)": "BOOL",
    **{
        f"tensor({kind}{bits})": f"{kind.upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "tensor(float16)": "FP16",
    "tensor(bfloat16)": "BF16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}


def read_tensors(nodes: list[Any], optional: bool = False) -> dict[str, GraphTensor]:
    """The runtime reports an unknown rank as it does a scalar."""
    tensors = {}
    for node in nodes:
        wrapped = node.type.startswith("optional(")
        kind = node.type.removeprefix("optional(")[:-1] if wrapped else node.type
        shape = tuple(size if isinstance(size, int) else -1 for size in node.shape)
        tensors[node.name] = GraphTensor(_DATATYPES.get(kind, kind), shape, optional or wrapped)
    return tensors
