"""A model's inputs and outputs as its file gives them: completing a config, and checking one."""

from dataclasses import dataclass
from typing import Any

from serve_app.config import hidden_tensors
from serve_app.config.hidden_tensors import batch_inputs, input_names, with_hidden_tensors
from serve_app.config.model_config import ConfigError, ModelConfig, data_type_for, datatype_of
from serve_app.config.signature import TensorSpec
from serve_app.core.tensors import DTYPES


@dataclass(frozen=True)
class GraphTensor:
    datatype: str
    """The protocol's name for the datatype, or the runtime's if the protocol has none."""
    shape: tuple[int, ...] | None
    """None if the rank is unknown."""
    optional: bool = False


@dataclass
class Graph:
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        """Complete a config as Triton does for ONNX: only if it lacks all inputs or outputs."""
        if (config.input or config.batch_input) and config.output:
            return
        tensors = self.inputs | self.outputs
        fixed = [name for name, tensor in tensors.items() if not _can_batch(tensor, config)]
        _complete_batching(config, fixed, default_max_batch_size)
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            if not getattr(config, kind):
                for name, tensor in tensors.items():
                    _fill(_add(config, kind, name, tensor), kind, tensor, config)

    def complete_each(self, config: ModelConfig, default_max_batch_size: int) -> None:
        """Complete a config as Triton does for TensorFlow and TensorRT: entry by entry."""
        full = with_hidden_tensors(config)
        listed = []
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            entries = getattr(config, kind)
            listed += [(e, kind, tensors[e.name]) for e in entries if e.name in tensors]
        known = input_names(full)
        added = [("input", n, tensor) for n, tensor in self.inputs.items() if n not in known]
        if not config.output:
            known = [entry.name for entry in full.output]
            added += [("output", n, t) for n, t in self.outputs.items() if n not in known]
        used = [(e.name, t) for e, _, t in listed] + [(name, t) for _, name, t in added]
        fixed = [name for name, t in used if t.shape is not None and not _can_batch(t, config)]
        unbatched = any(_rules_out_batches(entry, tensor) for entry, _, tensor in listed)
        _complete_batching(config, fixed, 0 if unbatched else default_max_batch_size)
        listed += [(_add(config, kind, name, t), kind, t) for kind, name, t in added]
        for entry, kind, tensor in listed:
            _fill(entry, kind, tensor, config)

    def check(self, config: ModelConfig) -> None:
        batched = config.max_batch_size > 0
        for entry in config.input:
            tensor = _check(entry.name, entry, "input", self.inputs)
            _check_shape(entry, "input", tensor, config, batched and entry.allow_ragged_batch)
            if entry.optional and not tensor.optional:
                raise tensor_error("input", entry.name, "is optional, but the model needs it")
        for entry in config.output:
            tensor = _check(entry.name, entry, "output", self.outputs)
            if entry.name not in hidden_tensors.scattered_outputs(config):
                _check_shape(entry, "output", tensor, config, ragged=False)
        for name, entry in batch_inputs(config).items():
            _check(name, entry, "input", self.inputs)
        listed = input_names(config)
        missing = [n for n, t in self.inputs.items() if n not in listed and not t.optional]
        if missing:
            raise ConfigError(f"the model has inputs that the config lacks: {missing}", "input")

    def scalars(self, config: ModelConfig) -> set[str]:
        """The inputs to pass as scalars. The protocol has none: dims [1] stands for one."""
        if config.max_batch_size:
            return set()
        single = [entry.name for entry in config.input if entry.dims == [1]]
        return {name for name in single if self.inputs[name].shape == ()}


def tensor_error(kind: str, name: str, cause: str) -> ConfigError:
    return ConfigError(f"{kind} {name!r} {cause}", kind, f'"{name}"')


def check_batch_limit(config: ModelConfig, limit: int, model: str) -> None:
    if config.max_batch_size > limit:
        message = f"max_batch_size is {config.max_batch_size}, but {model} allows {limit}"
        raise ConfigError(message, "max_batch_size")


def _can_batch(tensor: GraphTensor, config: ModelConfig) -> bool:
    first = (tensor.shape or ())[:1]
    return first == (-1,) or (first == (1,) and config.max_batch_size == 1)


def _rules_out_batches(entry: Any, tensor: GraphTensor) -> bool:
    """Whether an entry's dims leave no room for a batch, so that max_batch_size 0 is meant."""
    if not entry.dims or getattr(entry, "allow_ragged_batch", False):
        return False
    dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
    return tensor.shape is None or len(tensor.shape) != len(dims) + 1


def _complete_batching(config: ModelConfig, fixed: list[str], default_max_batch_size: int) -> None:
    if fixed and config.max_batch_size:
        cause = f"max_batch_size is {config.max_batch_size}, but the model cannot batch"
        why = f"the first dimension of {fixed[0]!r} is not variable"
        raise ConfigError(f"{cause}: {why}", "max_batch_size")
    if not fixed:
        config.max_batch_size = config.max_batch_size or default_max_batch_size
        if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()


def _add(config: ModelConfig, kind: str, name: str, tensor: GraphTensor) -> Any:
    entry = getattr(config, kind).add(name=name)
    if kind == "input":
        entry.optional = tensor.optional
    return entry


def _fill(entry: Any, kind: str, tensor: GraphTensor, config: ModelConfig) -> None:
    subject = f"the model's {kind} {entry.name!r}"
    if tensor.datatype not in DTYPES:
        raise ConfigError(f"{subject} is a {tensor.datatype}, which the protocol cannot carry")
    entry.data_type = entry.data_type or data_type_for(tensor.datatype)
    if entry.dims:
        return
    if tensor.shape is None:
        raise ConfigError(f"{subject} has no known rank, so the config must give its dims", kind)
    dims = tensor.shape[1:] if config.max_batch_size else tensor.shape
    entry.dims.extend(dims or [1])
    if not dims and config.max_batch_size:
        entry.reshape.SetInParent()


def _check(name: str, entry: Any, kind: str, tensors: dict[str, GraphTensor]) -> GraphTensor:
    tensor = tensors.get(name)
    if tensor is None:
        raise tensor_error(kind, name, f"is not in the model, which has {list(tensors)}")
    if (datatype := datatype_of(entry)) != tensor.datatype:
        raise tensor_error(kind, name, f"is {datatype}, but {tensor.datatype} in the model")
    return tensor


def _check_shape(
    entry: Any, kind: str, tensor: GraphTensor, config: ModelConfig, ragged: bool
) -> None:
    if not tensor.shape:
        return
    batched = config.max_batch_size > 0 and not ragged
    shape = (-1,) if ragged else TensorSpec(entry, batched).model_shape
    allowed = (-1, *tensor.shape[1:]) if batched and _can_batch(tensor, config) else tensor.shape
    # An output may be declared more loosely than the graph does; an input may not.
    agrees = len(shape) == len(allowed) and all(
        theirs in (-1, ours) or (ours == -1 and kind == "output")
        for ours, theirs in zip(shape, allowed, strict=True)
    )
    if not agrees:
        batch = " with the batch dimension that max_batch_size adds" if batched else ""
        cause = f"has shape {list(shape)}{batch}, but {list(tensor.shape)} in the model"
        raise tensor_error(kind, entry.name, cause)
