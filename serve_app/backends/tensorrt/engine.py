"""Loading a plan, and reading its tensors and profiles."""

import ctypes
import dataclasses
from typing import Any

import tensorrt as trt

from serve_app.backends.base import Context
from serve_app.backends.graph import Graph, GraphTensor
from serve_app.backends.tensorrt.profiles import Profile, Range
from serve_app.core.errors import LoadError
from serve_app.core.log import logger

_DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"}  # The other names are the protocol's.


class _Log(trt.ILogger):  # type: ignore[misc]
    """A logger that keeps the last error, since a failed call returns only False or None."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.last_error = ""

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self.last_error = message
            logger.error("TensorRT: %s", message)
        elif severity == trt.ILogger.Severity.WARNING:
            logger.warning("TensorRT: %s", message)


LOG = _Log()
"""TensorRT keeps the first logger that it is given, for the whole process."""


class Engine:
    def __init__(self, context: Context) -> None:
        for library in filter(None, context.settings.get("plugins", "").split(";")):
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        trt.init_libnvinfer_plugins(LOG, "")
        self._runtime = trt.Runtime(LOG)
        # A version-compatible plan carries code, so only the server's settings may allow it.
        server = dataclasses.replace(context, config=type(context.config)())
        self._runtime.engine_host_code_allowed = server.switch("version-compatible", False)
        self.native = self._runtime.deserialize_cuda_engine(context.file.read_bytes())
        if self.native is None:
            raise LoadError(
                f"TensorRT {trt.__version__} cannot load {context.file}. A plan needs the version "
                f"and the kind of GPU that built it. {LOG.last_error}"
            )
        self.graph = Graph({}, {})
        self.on_host: set[str] = set()
        for name in map(self.native.get_tensor_name, range(self.native.num_io_tensors)):
            self._add(name)

    def _add(self, name: str) -> None:
        native = self.native
        if (layout := native.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
            raise LoadError(f"the engine's tensor {name!r} is {layout.name}; Manta needs LINEAR")
        is_input = native.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        datatype = native.get_tensor_dtype(name).name
        side = self.graph.inputs if is_input else self.graph.outputs
        shape = tuple(native.get_tensor_shape(name))
        side[name] = GraphTensor(_DATATYPES.get(datatype, datatype), shape)
        if native.get_tensor_location(name) == trt.TensorLocation.HOST:
            self.on_host.add(name)

    def batching_graph(self) -> Graph:
        """The graph with a variable first dimension, if all tensors share one, as in Triton."""
        tensors = self.graph.inputs | self.graph.outputs
        if len({(tensor.shape or ())[:1] for tensor in tensors.values()}) > 1:
            return self.graph
        return Graph(
            _with_variable_batch(self.graph.inputs), _with_variable_batch(self.graph.outputs)
        )

    def profile(self, index: int) -> Profile:
        return {name: self._range(name, index) for name in self.graph.inputs}

    def _range(self, name: str, index: int) -> Range:
        shape = self.graph.inputs[name].shape or ()
        if self.native.is_shape_inference_io(name):
            # The index comes first here, whatever the bindings call the two arguments.
            least, best, most = self.native.get_tensor_profile_values(index, name)
            return Range(least, best, most, of_values=True)
        if -1 not in shape:
            return Range(shape, shape, shape)
        least, best, most = map(tuple, self.native.get_tensor_profile_shape(name, index))
        return Range(least, best, most)


def _with_variable_batch(tensors: dict[str, GraphTensor]) -> dict[str, GraphTensor]:
    return {
        name: GraphTensor(t.datatype, (-1, *t.shape[1:])) if t.shape else t
        for name, t in tensors.items()
    }
