"""Runs `model.savedmodel` and `model.graphdef`. Instances are threads on one session."""

import dataclasses
import os
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from serve_app.backends.base import Context
from serve_app.backends.graph import Graph, GraphTensor, tensor_error
from serve_app.backends.stacking import StackingBackend
from serve_app.backends.tensorflow.session import open_session, run_init_ops
from serve_app.config.hidden_tensors import input_names, with_hidden_tensors
from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.tensors import DATATYPES, Array, strings

_DATATYPES = {dtype.name: name for dtype, name in DATATYPES.items()} | {"string": "BYTES"}
_DEFAULT_SIGNATURE = "serving_default"
_Loaded = tuple[Graph, dict[str, Any], dict[str, Any]]
"""A model's graph, and TensorFlow's tensor for each of its inputs and of its outputs."""


class TensorFlowBackend(StackingBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session = open_session(context)
        self._is_saved_model = context.file.is_dir()
        load = _load_saved_model if self._is_saved_model else _load_graph_def
        try:
            self._graph, self._feeds, self._fetches = load(context, self._session)
        except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
            raise LoadError(f"TensorFlow cannot load {context.file}: {error}") from None

    def complete_config(self) -> None:
        if self._is_saved_model:
            self._graph.complete_each(self.context.config, self.context.default_max_batch_size)

    def prepare(self, config: ModelConfig) -> None:
        inputs = self._graph.inputs
        for entry in config.input:
            if entry.optional and entry.name in inputs:  # Only some outputs may depend on it.
                inputs[entry.name] = dataclasses.replace(inputs[entry.name], optional=True)
        self._graph.check(config)
        self._scalars = self._graph.scalars(config)
        run_init_ops(self.context, self._session)

    def close(self) -> None:
        self._session.close()

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        feed = {
            self._feeds[name]: array.reshape(()) if name in self._scalars else array
            for name, array in inputs.items()
        }
        try:
            outputs = self._session.run([self._fetches[name] for name in names], feed)
        except tf.errors.OpError as error:
            # The outer message ends with the stack that built the graph, which is not for clients.
            cause = error.__context__ if isinstance(error.__context__, type(error)) else error
            raise RequestError(f"TensorFlow failed: {cause.message}", Code.INTERNAL) from None
        return [_from_runtime(output) for output in outputs]


def _from_runtime(value: Any) -> Array:
    return strings([value], [1]) if isinstance(value, bytes) else np.atleast_1d(value)


def _load_saved_model(context: Context, session: Any) -> _Loaded:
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
    inputs, feeds = _read_signature(signature.inputs, session.graph)
    outputs, fetches = _read_signature(signature.outputs, session.graph)
    return Graph(inputs, outputs), feeds, fetches


def _load_graph_def(context: Context, session: Any) -> _Loaded:
    """Load a GraphDef. It marks no inputs or outputs, so the config must name their nodes."""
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
    feeds = {name: _find(name, "input", session.graph) for name in input_names(config)}
    fetches = {entry.name: _find(entry.name, "output", session.graph) for entry in config.output}
    return Graph(_describe_nodes(feeds), _describe_nodes(fetches)), feeds, fetches


def _describe_nodes(tensors: dict[str, Any]) -> dict[str, GraphTensor]:
    return {
        name: GraphTensor(_datatype(tensor.dtype), () if tensor.shape.rank == 0 else None)
        for name, tensor in tensors.items()
    }


def _read_signature(infos: Any, graph: Any) -> tuple[dict[str, GraphTensor], dict[str, Any]]:
    described, tensors = {}, {}
    for name, info in sorted(infos.items()):
        if not info.name:
            described[name] = GraphTensor("sparse or ragged tensor", None)
            continue
        tensors[name] = graph.get_tensor_by_name(info.name)
        shape = info.tensor_shape
        dims = None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
        optional = tensors[name].op.type == "PlaceholderWithDefault"
        described[name] = GraphTensor(_datatype(tf.as_dtype(info.dtype)), dims, optional)
    return described, tensors


def _find(name: str, kind: str, graph: Any) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        raise tensor_error(kind, name, "is not in the graph") from None


def _datatype(dtype: Any) -> str:
    return _DATATYPES.get(dtype.base_dtype.name, str(dtype.name))
