"""A tensor that lies on a GPU."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from serve_app.core.gpu import driver


@dataclasses.dataclass(frozen=True, slots=True)
class DeviceTensor:
    """Row-major numbers. Whoever passes one to the server has first waited until it is written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    gpu: int
    address: int
    owner: object = dataclasses.field(repr=False)
    """The memory stays valid for as long as this object lives."""

    @classmethod
    def empty(cls, dtype: np.dtype[Any], shape: Sequence[int], gpu: int) -> Self:
        memory = driver.Memory.on_gpu(gpu, math.prod(shape) * dtype.itemsize)
        return cls(dtype, tuple(shape), gpu, memory.address, memory)

    @classmethod
    def from_host(cls, array: npt.NDArray[Any], gpu: int) -> Self:
        tensor = cls.empty(array.dtype, array.shape, gpu)
        array = np.ascontiguousarray(array)
        driver.copy(gpu, tensor.address, array.ctypes.data, tensor.nbytes)
        return tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, shape: Sequence[int]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape))

    def __getitem__(self, rows: slice) -> Self:
        """A view of some consecutive rows."""
        start, stop, _ = rows.indices(self.shape[0])
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return dataclasses.replace(self, shape=(stop - start, *self.shape[1:]), address=address)

    def copy(self, gpu: int | None = None) -> Self:
        """A copy on that GPU; by default on its own."""
        copy = self.empty(self.dtype, self.shape, self.gpu if gpu is None else gpu)
        driver.copy(self.gpu, copy.address, self.address, self.nbytes)
        return copy

    def to_host(self) -> npt.NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        driver.copy(self.gpu, array.ctypes.data, self.address, self.nbytes)
        return array
