"""One instance's share of an engine: a stream, buffers, and a context for each profile."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorrt as trt

from serve_app.backends.tensorrt.engine import LOG, Engine
from serve_app.backends.tensorrt.memory import Buffer, Stream
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.tensors import DTYPES, Array


class _LateOutput(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose shape depends on the data, as after non-maximum suppression."""

    def __init__(self, buffer: Buffer) -> None:
        trt.IOutputAllocator.__init__(self)
        self._buffer = buffer
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        try:
            return self._buffer.reserve(size)
        except RequestError:
            return 0  # TensorRT then fails the run.

    def reallocate_output_async(
        self, name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class Runner:
    def __init__(self, engine: Engine, profiles: Iterable[int], strategy: Any) -> None:
        self._engine, self._stream = engine, Stream()
        graph = engine.graph
        self._dtypes = {name: DTYPES[tensor.datatype] for name, tensor in graph.outputs.items()}
        self._buffers = {name: Buffer(self._stream) for name in graph.inputs | graph.outputs}
        self._late = {name: _LateOutput(self._buffers[name]) for name in graph.outputs}
        self._contexts = {index: self._open(index, strategy) for index in profiles}
        self._stream.wait()

    def _open(self, profile: int, strategy: Any) -> Any:
        context = self._engine.native.create_execution_context(strategy)
        if not context or not context.set_optimization_profile_async(profile, self._stream.handle):
            raise LoadError(f"TensorRT cannot start profile {profile}: {LOG.last_error}")
        return context

    def run(self, profile: int, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        context = self._contexts[profile]
        # Held here, since TensorRT and CUDA are given only their addresses.
        inputs = {
            name: np.require(array, requirements=["C", "A"]) for name, array in inputs.items()
        }
        outputs: dict[str, Array] = {}
        try:
            self._bind_inputs(context, inputs)
            shapes = self._bind_outputs(context, outputs)
            _require(context.execute_async_v3(self._stream.handle))
            for name in set(names) - outputs.keys():
                shape = self._late[name].shape if -1 in shapes[name] else shapes[name]
                outputs[name] = self._buffers[name].read(shape, self._dtypes[name])
        finally:
            self._stream.wait()
        return [np.atleast_1d(outputs[name]) for name in names]

    def _bind_inputs(self, context: Any, inputs: dict[str, Array]) -> None:
        for name, array in inputs.items():
            on_host = name in self._engine.on_host
            address = array.ctypes.data if on_host else self._buffers[name].write(array)
            _require(context.set_input_shape(name, array.shape))
            _require(context.set_tensor_address(name, address))

    def _bind_outputs(self, context: Any, on_host: dict[str, Array]) -> dict[str, tuple[int, ...]]:
        """Every output needs memory, wanted or not. Gives their shapes, and fills `on_host`."""
        shapes = {}
        for name, dtype in self._dtypes.items():
            try:
                shape = shapes[name] = tuple(context.get_tensor_shape(name))
            except ValueError:  # The inputs are each in range, but contradict one another.
                raise _failure() from None
            if -1 in shape:
                _require(context.set_output_allocator(name, self._late[name]))
                continue
            if name in self._engine.on_host:
                address = on_host.setdefault(name, np.empty(shape, dtype)).ctypes.data
            else:
                address = self._buffers[name].reserve(math.prod(shape) * dtype.itemsize)
            _require(context.set_tensor_address(name, address))
        return shapes

    def close(self) -> None:
        self._contexts.clear()
        for buffer in self._buffers.values():
            buffer.close()
        self._stream.close()


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise _failure()


def _failure() -> RequestError:
    return RequestError(f"TensorRT failed: {LOG.last_error}", Code.INTERNAL)
