"""One instance's share of an engine: a CUDA stream, buffers, and a context for each profile."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorrt as trt

from serve_app.backends.staging import GPU, Local
from serve_app.backends.tensorrt.engine import LOG, Engine
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.gpu.driver import Memory, Stream
from serve_app.core.tensors import DTYPES, Array, DType, read


class _Buffer:
    """Memory on the GPU. It only grows, since freeing memory stalls the whole GPU."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._memory = Memory.on_gpu(GPU, 0)  # TensorRT needs an address for an empty tensor too.

    def reserve(self, size: int) -> int:
        """The address of that many bytes."""
        if size > self._memory.nbytes:
            self._memory = Memory.on_gpu(GPU, size)
        return self._memory.address

    def write(self, array: Array) -> int:
        """Start copying a contiguous array to the GPU. It must live until `Stream.wait`."""
        address = self.reserve(array.nbytes)
        self._stream.copy(address, array.ctypes.data, array.nbytes)
        return address

    def read(self, shape: tuple[int, ...], dtype: DType, keep_on_gpu: bool) -> Local:
        """Start copying out of the buffer. The tensor is filled once `Stream.wait` returns."""
        copy = DeviceTensor.empty(dtype, shape, GPU) if keep_on_gpu else np.empty(shape, dtype)
        self._stream.copy(_address(copy), self._memory.address, copy.nbytes)
        return copy


def _address(tensor: Local) -> int:
    return tensor.address if isinstance(tensor, DeviceTensor) else tensor.ctypes.data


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
        self._stream = Stream(GPU)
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

    def run(
        self, profile: int, inputs: Mapping[str, Local], names: list[str], keep_on_gpu: bool
    ) -> list[Local]:
        context = self._contexts[profile]
        # Held here, since TensorRT and CUDA are given only their addresses.
        inputs = {name: self._usable(name, tensor) for name, tensor in inputs.items()}
        outputs: dict[str, Local] = {}
        try:
            self._bind_inputs(context, inputs)
            shapes = self._bind_outputs(context, outputs)
            _require(context.execute_async_v3(self._stream.handle))
            for name in set(names) - outputs.keys():
                shape = self._allocators[name].shape if -1 in shapes[name] else shapes[name]
                outputs[name] = self._buffers[name].read(shape, self._dtypes[name], keep_on_gpu)
        finally:
            self._stream.wait()
        return [outputs[name].reshape(outputs[name].shape or (1,)) for name in names]

    def _usable(self, name: str, tensor: Local) -> Local:
        if isinstance(tensor, DeviceTensor) and name not in self._engine.on_host:
            return tensor
        return np.require(read(tensor), requirements=["C", "A"])

    def _bind_inputs(self, context: Any, inputs: Mapping[str, Local]) -> None:
        for name, tensor in inputs.items():
            if isinstance(tensor, DeviceTensor) or name in self._engine.on_host:
                address = _address(tensor)
            else:
                address = self._buffers[name].write(tensor)
            _require(context.set_input_shape(name, tensor.shape))
            _require(context.set_tensor_address(name, address))

    def _bind_outputs(self, context: Any, on_host: dict[str, Local]) -> dict[str, tuple[int, ...]]:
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
                address = _address(on_host.setdefault(name, np.empty(shape, dtype)))
            else:
                address = self._buffers[name].reserve(math.prod(shape) * dtype.itemsize)
            _require(context.set_tensor_address(name, address))
        return shapes


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise _failure()


def _failure() -> RequestError:
    return RequestError(f"TensorRT failed: {LOG.last_error}", Code.INTERNAL)
