"""Runs `model.savedmodel` and `model.graphdef`. Instances are threads on one session."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from serve_app.backends.base import Backend, Context
from serve_app.backends.graph import DEFAULT_MAX_BATCH_SIZE
from serve_app.backends.stacking import Stacker
from serve_app.backends.tensorflow.formats import load_graph_def, load_saved_model
from serve_app.backends.tensorflow.session import open_session, run_init_ops
from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.messages import Response
from serve_app.core.tensors import Array, strings
from serve_app.scheduling.job import Job, OpenStream


class TensorFlowBackend(Backend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session = open_session(context)
        self._is_saved_model = context.file.is_dir()
        load = load_saved_model if self._is_saved_model else load_graph_def
        try:
            self._graph, self._feeds, self._fetches = load(context, self._session)
        except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
            raise LoadError(f"TensorFlow cannot load {context.file}: {error}") from None

    def complete_config(self) -> None:
        if self._is_saved_model:
            default = self.context.number("default-max-batch-size", DEFAULT_MAX_BATCH_SIZE)
            self._graph.complete_each(self.context.config, default)

    def start(self) -> None:
        config, inputs = with_hidden_tensors(self.context.config), self._graph.inputs
        for entry in config.input:
            if entry.optional and entry.name in inputs:  # Only some outputs may depend on it.
                inputs[entry.name] = dataclasses.replace(inputs[entry.name], optional=True)
        self._graph.check(config)
        self._scalars = self._graph.scalars(config)
        self._stacker = Stacker(config, self._run)
        run_init_ops(self.context, self._session)

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response]:
        return self._stacker.execute([job.request for job in batch])

    def close(self) -> None:
        self._session.close()

    def _run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        feed = {
            self._feeds[name]: array.reshape(()) if name in self._scalars else array
            for name, array in inputs.items()
        }
        try:
            outputs = self._session.run([self._fetches[name] for name in names], feed)
        except tf.errors.OpError as error:
            # Its own message ends with the stack that built the graph, which is not for clients.
            cause = error.__context__ if isinstance(error.__context__, type(error)) else error
            raise RequestError(f"TensorFlow failed: {cause.message}", Code.INTERNAL) from None
        return [_from_runtime(output) for output in outputs]


def _from_runtime(value: Any) -> Array:
    return strings([value], [1]) if isinstance(value, bytes) else np.atleast_1d(value)
