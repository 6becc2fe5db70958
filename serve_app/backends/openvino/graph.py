"""A model's inputs and outputs, under the names that clients use."""

from typing import Any

from serve_app.backends.openvino.runtime import ov
from serve_app.config.model_config import ConfigError, ModelConfig, data_type_for

TYPES = {
    "BOOL": ov.Type.boolean,
    **{f"INT{bits}": getattr(ov.Type, f"i{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(ov.Type, f"u{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(ov.Type, f"f{bits}") for bits in (16, 32, 64)},
    "BF16": ov.Type.bf16,
    "BYTES": ov.Type.string,
}


class Graph:
    """An OpenVINO model and its tensors' names. Tensors go by index, which survives changes."""

    def __init__(self, model: Any, renamed: dict[str, dict[str, str]]) -> None:
        """`renamed` holds new names for the model's own, under "input" and "output"."""
        self.model = model
        self.warnings: list[str] = []
        self.names: dict[str, list[str]] = {}
        self._indices: dict[str, dict[str, int]] = {}
        for kind, new in renamed.items():
            ports = self.ports(kind)
            own = [sorted(port.get_names()) or [f"{kind}_{i}"] for i, port in enumerate(ports)]
            firsts = [names[0] for names in own]
            for name in sorted(set(new).difference(*own)):
                self.warnings.append(f"it has no {kind} {name!r} to rename, only {firsts}")
            known = [[new[name] for name in names if new.get(name)] or names for names in own]
            self.names[kind] = [names[0] for names in known]
            if len(set(self.names[kind])) < len(known):
                raise ConfigError(f"two {kind}s have the same name: {self.names[kind]}")
            self._indices[kind] = {name: i for i, names in enumerate(known) for name in names}
            self._indices[kind] |= {name: i for i, name in enumerate(self.names[kind])}

    def ports(self, kind: str) -> list[Any]:
        return list(self.model.inputs if kind == "input" else self.model.outputs)

    def has(self, kind: str, name: str) -> bool:
        return name in self._indices[kind]

    def index(self, kind: str, name: str, asker: str = "the config") -> int:
        if not self.has(kind, name):
            cause = f"{asker} names {kind} {name!r}, but the model has {self.names[kind]}"
            raise ConfigError(cause, kind, f'"{name}"')
        return self._indices[kind][name]

    def complete(self, config: ModelConfig, default_max_batch_size: int, auto: set[int]) -> None:
        """Complete a config. As in Triton, a model batches if every layout has an N."""
        ports = [*self.ports("input"), *self.ports("output")]
        if default_max_batch_size and all(batch_axis(port) == 0 for port in ports):
            # Dims that hold the batch would no longer fit.
            if not config.max_batch_size and not self._lists_every_dimension(config):
                config.max_batch_size = default_max_batch_size
            if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
                config.dynamic_batching.SetInParent()
        for kind in ("input", "output"):
            if not getattr(config, kind):
                for index, port in enumerate(self.ports(kind)):
                    # An input whose shape is `auto` takes any size, and then so may each output.
                    varies = index in auto if kind == "input" else bool(auto)
                    _add(config, kind, self.names[kind][index], port, varies)

    def _lists_every_dimension(self, config: ModelConfig) -> bool:
        return any(
            self.ports(kind)[self.index(kind, entry.name)].get_partial_shape().rank
            == ov.Dimension(len(entry.reshape.shape if entry.HasField("reshape") else entry.dims))
            for kind in ("input", "output")
            for entry in getattr(config, kind)
        )


def batch_axis(port: Any) -> int | None:
    layout = ov.layout_helpers.get_layout(port)
    has_batch = ov.layout_helpers.has_batch(layout)
    return int(ov.layout_helpers.batch_idx(layout)) if has_batch else None


def sizes(shape: Any) -> list[int]:
    """A shape as a list, with -1 for each size that varies."""
    return [size.get_length() if size.is_static else -1 for size in shape]


def _add(config: ModelConfig, kind: str, name: str, port: Any, varies: bool) -> None:
    element, shape = port.get_element_type(), port.get_partial_shape()
    datatype = next((datatype for datatype, known in TYPES.items() if known == element), None)
    if datatype is None or shape.rank.is_dynamic:
        missing = "rank" if datatype else f"datatype that the protocol has, but {element}"
        raise ConfigError(f"the model's {kind} {name!r} has no {missing}; list the {kind}s", kind)
    dims = [-1 if varies or size == 0 else size for size in sizes(shape)]
    if config.max_batch_size:
        dims = dims[1:]
    entries = getattr(config, kind)
    entry = entries.add(name=name, data_type=data_type_for(datatype), dims=dims or [1])
    if not dims and config.max_batch_size:
        entry.reshape.SetInParent()
