"""An ONNX graph's inputs and outputs: completing a config from them, and checking one."""

from dataclasses import dataclass
from typing import Any

from serve_app.repository.config import ConfigError, ModelConfig, data_type_for
from serve_app.signature import TensorSpec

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


@dataclass(frozen=True)
class GraphTensor:
    onnx_type: str
    shape: tuple[int, ...]
    """Empty for a scalar, and also when the graph does not give the rank."""
    optional: bool

    @property
    def datatype(self) -> str | None:
        return _DATATYPES.get(self.onnx_type)


def _read(nodes: list[Any], optional: bool = False) -> dict[str, GraphTensor]:
    return {
        node.name: GraphTensor(
            node.type.removeprefix("optional(")[:-1] if _is_optional(node) else node.type,
            tuple(size if isinstance(size, int) else -1 for size in node.shape),
            optional or _is_optional(node),
        )
        for node in nodes
    }


def _is_optional(node: Any) -> bool:
    return bool(node.type.startswith("optional("))


class Graph:
    def __init__(self, session: Any) -> None:
        self.inputs = _read(session.get_inputs())
        self.outputs = _read(session.get_outputs())
        self.initializers = _read(session.get_overridable_initializers(), optional=True)

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        """As in Triton, a config that lists both inputs and outputs is left alone."""
        if config.input and config.output:
            return
        tensors = self.inputs | self.outputs
        fixed = [name for name, tensor in tensors.items() if tensor.shape[:1] != (-1,)]
        if fixed and config.max_batch_size:
            raise ConfigError(
                f"max_batch_size is {config.max_batch_size}, but the model cannot batch: "
                f"the first dimension of {fixed[0]!r} is not variable",
                "max_batch_size",
            )
        if not fixed:
            config.max_batch_size = config.max_batch_size or default_max_batch_size
            if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
                config.dynamic_batching.SetInParent()
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            if not getattr(config, kind):
                for name, tensor in tensors.items():
                    _add(config, kind, name, tensor)

    def check(self, config: ModelConfig) -> None:
        batched = config.max_batch_size > 0
        for entry in config.input:
            tensor = _check(entry, "input", self.inputs | self.initializers, batched)
            if entry.optional and not tensor.optional:
                message = f"input {entry.name!r} is optional, but the model needs it"
                raise ConfigError(message, "input", f'"{entry.name}"')
        for entry in config.output:
            _check(entry, "output", self.outputs, batched)
        listed = {entry.name for entry in config.input}
        missing = [
            n for n, tensor in self.inputs.items() if n not in listed and not tensor.optional
        ]
        if missing:
            raise ConfigError(f"the model has inputs that the config lacks: {missing}", "input")


def _add(config: ModelConfig, kind: str, name: str, tensor: GraphTensor) -> None:
    if tensor.datatype is None:
        raise ConfigError(
            f"the model's {kind} {name!r} is a {tensor.onnx_type}, which the protocol cannot carry"
        )
    dims = tensor.shape[1:] if config.max_batch_size else tensor.shape
    entry = getattr(config, kind).add(
        name=name, data_type=data_type_for(tensor.datatype), dims=dims or [1]
    )
    if not dims and config.max_batch_size:
        entry.reshape.SetInParent()
    if kind == "input":
        entry.optional = tensor.optional


def _check(entry: Any, kind: str, tensors: dict[str, GraphTensor], batched: bool) -> GraphTensor:
    def fault(cause: str) -> ConfigError:
        return ConfigError(f"{kind} {entry.name!r} {cause}", kind, f'"{entry.name}"')

    spec, tensor = TensorSpec(entry, batched), tensors.get(entry.name)
    if tensor is None:
        raise fault(f"is not in the model, which has {list(tensors)}")
    if spec.datatype != tensor.datatype:
        raise fault(f"is {spec.datatype}, but {tensor.datatype or tensor.onnx_type} in the model")
    shape = (-1,) if batched and getattr(entry, "allow_ragged_batch", False) else spec.model_shape
    # An output may be declared more loosely than the graph does; an input may not.
    agrees = len(shape) == len(tensor.shape) and all(
        theirs in (-1, ours) or (ours == -1 and kind == "output")
        for ours, theirs in zip(shape, tensor.shape, strict=True)
    )
    if tensor.shape and not agrees:
        batch = " with the batch dimension that max_batch_size adds" if batched else ""
        raise fault(f"has shape {list(shape)}{batch}, but {list(tensor.shape)} in the model")
    return tensor
