"""Loading a SavedModel or a GraphDef into a session, and finding its tensors."""

import os
from typing import Any, NamedTuple

import tensorflow as tf

from serve_app.backends.base import Context
from serve_app.backends.graph import Graph, GraphTensor
from serve_app.config.hidden_tensors import batch_inputs, with_hidden_tensors
from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.tensors import DATATYPES

_DATATYPES = {dtype.name: name for dtype, name in DATATYPES.items()} | {"string": "BYTES"}
_DEFAULT_SIGNATURE = "serving_default"


class Loaded(NamedTuple):
    graph: Graph
    feeds: dict[str, Any]
    """TensorFlow's tensor for each input."""
    fetches: dict[str, Any]


def load_saved_model(context: Context, session: Any) -> Loaded:
    tags = [tag.strip() for tag in (context.text("TF_GRAPH_TAG") or "serve").split(",")]
    with session.graph.as_default():
        saved = tf.compat.v1.saved_model.load(session, tags, os.fspath(context.file))
    names = sorted(name for name in saved.signature_def if not name.startswith("__saved_model_"))
    name = context.text("TF_SIGNATURE_DEF")
    # Triton takes any other if the default is absent. That is safe only where there is no choice.
    name = name or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name not in names:
        message = f"the model has no signature {name!r}; set TF_SIGNATURE_DEF to one of {names}"
        raise ConfigError(message, '"TF_SIGNATURE_DEF"')
    signature = saved.signature_def[name]
    inputs, feeds = _read_side(signature.inputs, session.graph)
    outputs, fetches = _read_side(signature.outputs, session.graph)
    return Loaded(Graph(inputs, outputs), feeds, fetches)


def load_graph_def(context: Context, session: Any) -> Loaded:
    """It does not mark its inputs and outputs, so they are the nodes that the config names."""
    config: ModelConfig = with_hidden_tensors(context.config)
    if not config.input or not config.output:
        raise ConfigError("a GraphDef model needs a config that lists its inputs and outputs")
    definition = tf.compat.v1.GraphDef.FromString(context.file.read_bytes())
    if not definition.node:  # Much that is no GraphDef parses as one, with unknown fields.
        raise ValueError("it holds no graph")
    for node in definition.node:
        # Graphs are often frozen with a batch of 1. Only Python's session holds a feed to that.
        if node.op == "Placeholder" and node.attr["shape"].shape.dim:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())
        node.attr.pop("_output_shapes", None)
    with session.graph.as_default():
        tf.import_graph_def(definition, name="")
    names = [*(entry.name for entry in config.input), *batch_inputs(config)]
    feeds = {name: _find(name, "input", session.graph) for name in names}
    fetches = {entry.name: _find(entry.name, "output", session.graph) for entry in config.output}
    inputs, outputs = (
        {n: GraphTensor(_datatype(t.dtype), () if t.shape.rank == 0 else None) for n, t in side}
        for side in (feeds.items(), fetches.items())
    )
    return Loaded(Graph(inputs, outputs), feeds, fetches)


def _read_side(infos: Any, graph: Any) -> tuple[dict[str, GraphTensor], dict[str, Any]]:
    described, tensors = {}, {}
    for name, info in sorted(infos.items()):
        if not info.name:
            described[name] = GraphTensor("sparse or ragged tensor", None)
            continue
        tensors[name] = graph.get_tensor_by_name(info.name)
        shape = info.tensor_shape
        described[name] = GraphTensor(
            _datatype(tf.as_dtype(info.dtype)),
            None if shape.unknown_rank else tuple(dim.size for dim in shape.dim),
            optional=tensors[name].op.type == "PlaceholderWithDefault",
        )
    return described, tensors


def _find(name: str, kind: str, graph: Any) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        raise ConfigError(f"{kind} {name!r} is not in the graph", kind, f'"{name}"') from None


def _datatype(dtype: Any) -> str:
    return _DATATYPES.get(dtype.base_dtype.name, str(dtype.name))
