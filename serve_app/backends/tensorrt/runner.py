"""One instance's share of an engine: a CUDA stream, buffers, and a context for each profile."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorrt as trt
from cuda.bindings import runtime as cuda

from serve_app.backends.tensorrt.engine import LOG, Engine
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.tensors import DTYPES, Array, DType


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *results = outcome
    if status != cuda.cudaError_t.cudaSuccess:
        raise RequestError(f"CUDA failed: {status.name}", Code.INTERNAL)
    return results[0] if results else None


def start_cuda() -> None:
    _checked(cuda.cudaSetDevice(0))


class _Stream:
    def __init__(self) -> None:
        self.handle = int(_checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking)))

    def wait(self) -> None:
        _checked(cuda.cudaStreamSynchronize(self.handle))

    def close(self) -> None:
        cuda.cudaStreamDestroy(self.handle)


class _Buffer:
    """Memory on the GPU. It only grows, since freeing memory stalls the whole GPU."""

    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        self._address = self._size = 0

    def reserve(self, size: int) -> int:
        """The address of that many bytes. TensorRT needs one for an empty tensor too."""
        if max(size, 1) > self._size:
            self.close()
            self._address = int(_checked(cuda.cudaMalloc(max(size, 1))))
            self._size = max(size, 1)
        return self._address

    def write(self, array: Array) -> int:
        """Start copying a contiguous array to the GPU. It must live until `_Stream.wait`."""
        address = self.reserve(array.nbytes)
        self._copy(address, array.ctypes.data, array.nbytes, "cudaMemcpyHostToDevice")
        return address

    def read(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Start copying from the GPU. The array is filled once `_Stream.wait` returns."""
        array = np.empty(shape, dtype)
        self._copy(array.ctypes.data, self._address, array.nbytes, "cudaMemcpyDeviceToHost")
        return array

    def _copy(self, target: int, source: int, size: int, direction: str) -> None:
        if size:
            kind = getattr(cuda.cudaMemcpyKind, direction)
            _checked(cuda.cudaMemcpyAsync(target, source, size, kind, self._stream.handle))

    def close(self) -> None:
        if self._address:
            cuda.cudaFree(self._address)
        self._address = self._size = 0


class _OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
    """Allocates an output whose shape depends on the data, as after non-maximum suppression."""

    def __init__(self, buffer: _Buffer) -> None:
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
        self._engine = engine
        self._stream = _Stream()
        graph = engine.graph
        self._dtypes = {name: DTYPES[tensor.datatype] for name, tensor in graph.outputs.items()}
        self._buffers = {name: _Buffer(self._stream) for name in graph.inputs | graph.outputs}
        self._allocators = {name: _OutputAllocator(self._buffers[name]) for name in graph.outputs}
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
                shape = self._allocators[name].shape if -1 in shapes[name] else shapes[name]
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
        """Give every output memory, wanted or not. Returns their shapes, and fills `on_host`."""
        shapes = {}
        for name, dtype in self._dtypes.items():
            try:
                shape = shapes[name] = tuple(context.get_tensor_shape(name))
            except ValueError:  # The inputs are each in range, but contradict one another.
                raise _failure() from None
            if -1 in shape:
                _require(context.set_output_allocator(name, self._allocators[name]))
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
