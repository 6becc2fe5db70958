"""An ONNX graph's inputs and outputs: completing a config from them, and checking one."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from serve_app.repository.config import ConfigError, ModelConfig, data_type_for, datatype_of
from serve_app.repository.hidden_tensors import batch_inputs, scattered_outputs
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
        if (config.input or config.batch_input) and config.output:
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
            tensor = _check(entry, "input", self.inputs | self.initializers)
            shape = TensorSpec(entry, batched).model_shape
            ragged = batched and entry.allow_ragged_batch
            _check_shape(entry, "input", (-1,) if ragged else shape, tensor, batched and not ragged)
            if entry.optional and not tensor.optional:
                message = f"input {entry.name!r} is optional, but the model needs it"
                raise ConfigError(message, "input", f'"{entry.name}"')
        for entry in config.output:
            tensor = _check(entry, "output", self.outputs)
            if entry.name not in scattered_outputs(config):
                _check_shape(
                    entry, "output", TensorSpec(entry, batched).model_shape, tensor, batched
                )
        for name, entry in batch_inputs(config).items():
            _check(SimpleNamespace(name=name, data_type=entry.data_type), "input", self.inputs)
        listed = {entry.name for entry in config.input} | batch_inputs(config).keys()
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


def _fault(entry: Any, kind: str, cause: str) -> ConfigError:
    return ConfigError(f"{kind} {entry.name!r} {cause}", kind, f'"{entry.name}"')


def _check(entry: Any, kind: str, tensors: dict[str, GraphTensor]) -> GraphTensor:
    tensor = tensors.get(entry.name)
    if tensor is None:
        raise _fault(entry, kind, f"is not in the model, which has {list(tensors)}")
    if datatype_of(entry) != tensor.datatype:
        theirs = tensor.datatype or tensor.onnx_type
        raise _fault(entry, kind, f"is {datatype_of(entry)}, but {theirs} in the model")
    return tensor


def _check_shape(
    entry: Any, kind: str, shape: tuple[int, ...], tensor: GraphTensor, batched: bool
) -> None:
    # An output may be declared more loosely than the graph does; an input may not.
    agrees = len(shape) == len(tensor.shape) and all(
        theirs in (-1, ours) or (ours == -1 and kind == "output")
        for ours, theirs in zip(shape, tensor.shape, strict=True)
    )
    if tensor.shape and not agrees:
        batch = " with the batch dimension that max_batch_size adds" if batched else ""
        cause = f"has shape {list(shape)}{batch}, but {list(tensor.shape)} in the model"
        raise _fault(entry, kind, cause)
