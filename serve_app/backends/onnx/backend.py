"""Runs `model.onnx`. Instances are threads on one session."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort

from serve_app.backends.base import Backend, Context
from serve_app.backends.graph import DEFAULT_MAX_BATCH_SIZE, Graph
from serve_app.backends.onnx.graph import read_tensors
from serve_app.backends.onnx.session import open_session, run_options
from serve_app.backends.stacking import Stacker
from serve_app.backends.text import execute_as_text
from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Response
from serve_app.core.tensors import BF16, Array, strings
from serve_app.scheduling.job import Job, OpenStream

_ONNX_BFLOAT16 = 16


class OnnxBackend(Backend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session = open_session(context)
        self._options = run_options(context)
        self._graph = Graph(
            read_tensors(self._session.get_inputs()), read_tensors(self._session.get_outputs())
        )

    def complete_config(self) -> None:
        default = self.context.number("default-max-batch-size", DEFAULT_MAX_BATCH_SIZE)
        self._graph.complete(self.context.config, default)

    def start(self) -> None:
        config, graph = with_hidden_tensors(self.context.config), self._graph
        graph.inputs |= read_tensors(self._session.get_overridable_initializers(), optional=True)
        graph.check(config)
        self._stacker = Stacker(config, self._run)
        self._scalars = graph.scalars(config)
        self._text_inputs = [n for n, tensor in graph.inputs.items() if tensor.datatype == "BYTES"]
        self._gives_bf16 = any(graph.outputs[out.name].datatype == "BF16" for out in config.output)

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response]:
        return execute_as_text(self._stacker, [job.request for job in batch], self._text_inputs)

    def _run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        feed = {
            name: _to_runtime(array.reshape(()) if name in self._scalars else array)
            for name, array in inputs.items()
        }
        try:
            if self._gives_bf16:
                values = {name: _as_ort_value(value) for name, value in feed.items()}
                outputs = self._session.run_with_ort_values(names, values, self._options)
            else:
                outputs = self._session.run(names, feed, self._options)
        except Exception as error:  # The runtime's exceptions share no base class.
            raise RequestError(f"ONNX Runtime failed: {error}", Code.INTERNAL) from None
        return [_from_runtime(output) for output in outputs]


def _to_runtime(array: Array) -> Any:
    if array.dtype != BF16:
        return array
    bits = np.require(array, requirements=["C", "A"]).view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)


def _as_ort_value(value: Any) -> ort.OrtValue:
    return value if isinstance(value, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(value)


def _from_runtime(value: Any) -> Array:
    if not isinstance(value, ort.OrtValue):
        array: Array = value
    elif value.element_type() == _ONNX_BFLOAT16:  # The runtime has no NumPy type for it.
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        array = np.frombuffer(data, BF16).reshape(value.shape())
    else:
        array = value.numpy()
    if array.dtype.hasobject:
        array = strings([item.encode() for item in array.flat], array.shape)
    return np.atleast_1d(array)
