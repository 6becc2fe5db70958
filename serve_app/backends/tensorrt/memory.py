"""The little of CUDA that TensorRT leaves to its caller: a stream, and memory on the GPU."""

from typing import Any

import numpy as np
from cuda.bindings import runtime as cuda

from serve_app.core.errors import Code, RequestError
from serve_app.core.tensors import Array, DType


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *results = outcome
    if status != cuda.cudaError_t.cudaSuccess:
        raise RequestError(f"CUDA failed: {status.name}", Code.INTERNAL)
    return results[0] if results else None


def start_cuda() -> None:
    _checked(cuda.cudaSetDevice(0))


class Stream:
    def __init__(self) -> None:
        self.handle = int(_checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking)))

    def wait(self) -> None:
        _checked(cuda.cudaStreamSynchronize(self.handle))

    def close(self) -> None:
        cuda.cudaStreamDestroy(self.handle)


class Buffer:
    """It only grows, since to free memory stalls the whole GPU."""

    def __init__(self, stream: Stream) -> None:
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
        """`array` is contiguous, and must live until the stream has been waited for."""
        address = self.reserve(array.nbytes)
        self._copy(address, array.ctypes.data, array.nbytes, "cudaMemcpyHostToDevice")
        return address

    def read(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """The array is filled once the stream has been waited for."""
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
