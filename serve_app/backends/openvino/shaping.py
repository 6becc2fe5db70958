"""Changing a model's layouts, shapes and datatypes to those that clients send."""

from typing import Any

from serve_app.backends.base import Context
from serve_app.backends.graph import tensor_error
from serve_app.backends.openvino.graph import TYPES, Graph, batch_axis, sizes
from serve_app.backends.openvino.options import table
from serve_app.backends.openvino.runtime import ov, trying_to
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.config.signature import TensorSpec


def apply_parameters(graph: Graph, context: Context) -> set[int]:
    """Apply LAYOUTS, INPUT_SHAPES and BATCH_SIZE. Returns the inputs whose shape is `auto`."""
    _set_layouts(graph, table(context, "LAYOUTS", dict[str, str]))
    auto_inputs: set[int] = set()
    shapes = {}
    for name, text in table(context, "INPUT_SHAPES", dict[str, str]).items():
        if (name, text) == ("", "auto"):
            auto_inputs.update(range(len(graph.names["input"])))
        elif text == "auto":
            auto_inputs.add(_input(graph, name, "a shape"))
        else:
            with trying_to(f"read the shape {text!r}"):
                shapes[_input(graph, name, "a shape")] = ov.PartialShape(text)
    _reshape(graph, shapes)
    if batch_size := context.text("BATCH_SIZE"):
        with trying_to(f"set the batch size to {batch_size}"):
            _reshape(graph, _with_batch(graph, ov.Dimension(batch_size)))
    return auto_inputs


def _input(graph: Graph, name: str, what: str) -> int:
    """The index of the named input. An empty name means the model's only input."""
    if name:
        return graph.index("input", name, what)
    if len(names := graph.names["input"]) != 1:
        raise ConfigError(f"{what} must name its input, since the model has {names}")
    return 0


def _set_layouts(graph: Graph, layouts: dict[str, str]) -> None:
    if not layouts:
        return
    with trying_to(f"apply the layouts {layouts}"):
        steps = ov.preprocess.PrePostProcessor(graph.model)
        for name, text in layouts.items():
            if graph.has("output", name) and not graph.has("input", name):
                side = steps.output(graph.index("output", name))
            else:
                side = steps.input(_input(graph, name, "a layout"))
            sent, _, own = text.partition(":")
            side.tensor().set_layout(ov.Layout(sent))
            side.model().set_layout(ov.Layout(own or sent))
        graph.model = steps.build()


def _with_batch(graph: Graph, size: Any) -> dict[int, Any]:
    shapes = {}
    for index, port in enumerate(graph.ports("input")):
        if dims := list(port.get_partial_shape()):
            dims[batch_axis(port) or 0] = size
            shapes[index] = ov.PartialShape(dims)
    return shapes


def _reshape(graph: Graph, shapes: dict[int, Any]) -> None:
    ports, names = graph.ports("input"), graph.names["input"]
    shapes = {i: shape for i, shape in shapes.items() if shape != ports[i].get_partial_shape()}
    if shapes:
        wanted = " and ".join(f"{names[index]!r} to {shape}" for index, shape in shapes.items())
        with trying_to(f"reshape {wanted}"):
            graph.model.reshape(shapes)


def fit_to_config(graph: Graph, config: ModelConfig, reshape: bool, fixed_batch: bool) -> None:
    """Check the model against the config and adapt it. With `reshape`, the config's dims win."""
    listed = {graph.index("input", entry.name): entry for entry in config.input}
    if missing := [name for i, name in enumerate(graph.names["input"]) if i not in listed]:
        raise ConfigError(f"the model has inputs that the config lacks: {missing}", "input")
    batched = config.max_batch_size > 0
    batch_size = config.max_batch_size if fixed_batch else -1
    shapes = {}
    for index, entry in listed.items():
        if entry.optional or (batched and entry.allow_ragged_batch):
            field = "optional" if entry.optional else "allow_ragged_batch"
            raise tensor_error("input", entry.name, f"sets {field}, which an OpenVINO model cannot")
        ours, theirs = _shape(entry, batched), graph.ports("input")[index].get_partial_shape()
        if (reshape and not _is_scalar(ours, theirs)) or theirs.rank.is_dynamic:
            theirs = ours
        _compare(entry, "input", theirs, batched)
        if batched:
            theirs = ov.PartialShape([ov.Dimension(batch_size), *list(theirs)[1:]])
        shapes[index] = theirs
    _reshape(graph, shapes)
    for entry in config.output:
        theirs = graph.ports("output")[graph.index("output", entry.name)].get_partial_shape()
        _compare(entry, "output", theirs, batched)
        must_batch = config.max_batch_size > 1 and theirs.rank.is_static
        if must_batch and sizes(theirs)[0] not in (-1, batch_size):
            cause = f"has shape {theirs} whatever the batch size, so max_batch_size must be 0"
            raise tensor_error("output", entry.name, cause)
    _convert_types(graph, config)


def _shape(entry: Any, batched: bool) -> Any:
    return ov.PartialShape(list(TensorSpec(entry, batched).model_shape))


def _is_scalar(ours: Any, theirs: Any) -> bool:
    """Whether dims [1] stand for a scalar in the model. The protocol has no scalars."""
    return bool(sizes(ours) == [1] and theirs.rank.is_static and not len(theirs))


def _compare(entry: Any, kind: str, theirs: Any, batched: bool) -> None:
    ours = _shape(entry, batched)
    if not (ours.compatible(theirs) or _is_scalar(ours, theirs)):
        batch = " with the batch dimension that max_batch_size adds" if batched else ""
        hint = "; RESHAPE_IO_LAYERS changes the model's" if kind == "input" else ""
        cause = f"has shape {sizes(ours)}{batch}, but {theirs} in the model{hint}"
        raise tensor_error(kind, entry.name, cause)


def _convert_types(graph: Graph, config: ModelConfig) -> None:
    """Add conversions where the config's datatypes are not the model's, as Triton does."""
    steps = ov.preprocess.PrePostProcessor(graph.model)
    for kind in ("input", "output"):
        for entry in getattr(config, kind):
            index, wanted = graph.index(kind, entry.name), TYPES[datatype_of(entry)]
            own = graph.ports(kind)[index].get_element_type()
            if own != wanted and ov.Type.string in (own, wanted):
                cause = f"is {datatype_of(entry)}, but {own.get_type_name()} in the model"
                raise tensor_error(kind, entry.name, cause)
            if own != wanted:
                getattr(steps, kind)(index).tensor().set_element_type(wanted)
    with trying_to("convert the model's datatypes to the config's"):
        graph.model = steps.build()
