"""Tensors: NumPy arrays, their KServe datatypes and their binary form.

An array's dtype is its datatype. BYTES tensors are object arrays of `bytes`.
"""

import asyncio
import dataclasses
import math
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from serve_app.core import offload
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.gpu.ipc import InCudaRegion

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
BYTES = DTYPES["BYTES"]
BF16 = DTYPES["BF16"]
MISSING_TEXT = b"\xffmissing"
"""In a table model's BYTES input, what NaN is among numbers. It is no UTF-8, so no real text."""

_LENGTH = struct.Struct("<I")
_COPY_BELOW_BYTES = 16 * 1024  # Under this size, a copy costs less than making a view.


class Reference(Protocol):
    """Names bytes that lie in a store which processes share. Ray's ObjectRef is one."""

    def future(self) -> Future[Any]: ...


@dataclasses.dataclass(frozen=True, slots=True)
class Stored:
    """A large tensor that lies in the shared store. It can be checked and batched unread."""

    dtype: DType
    shape: tuple[int, ...]
    nbytes: int
    reference: Reference
    lease: object = None
    """The replica that stored the tensor stays up for as long as this object lives."""

    def reshape(self, shape: Sequence[int]) -> "Stored":
        return dataclasses.replace(self, shape=tuple(shape))

    def _view(self, data: Array) -> Array:
        if data.dtype == self.dtype:  # As a caller stored it, and not as bytes.
            return np.ascontiguousarray(data).reshape(self.shape)
        return from_buffer("stored tensor", self.dtype, self.shape, data.data)


Tensor: TypeAlias = Array | Stored | DeviceTensor | InCudaRegion


LARGE_TENSOR_BYTES = 2**20
"""From this size on, a tensor goes through the store, unless a socket can take it."""
HUGE_TENSOR_BYTES = 16 * 2**20
"""From this size on, a pipeline passes a tensor through the store. Below it, copies cost less."""

put_in_store: Callable[[Array], Reference] | None = None
"""Puts bytes in the shared store. Set only in a process whose outputs all go to others."""


def snapshot(array: Array, by_reference: bool) -> Tensor:
    """A copy of an array's present values. With `by_reference`, a huge one goes to the store."""
    if not by_reference or array.nbytes < HUGE_TENSOR_BYTES or put_in_store is None:
        return np.array(array, order="C")
    data = np.frombuffer(to_buffer(array), np.uint8)
    return Stored(array.dtype, array.shape, array.nbytes, put_in_store(data))


def read(tensor: Tensor) -> Array:
    """The tensor's values, which may be read-only. This can block: keep it off the event loop."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if isinstance(tensor, DeviceTensor):
        return tensor.to_host()
    assert isinstance(tensor, Stored)  # A region is opened before anything reads the request.
    try:
        return tensor._view(tensor.reference.future().result())
    except Exception:  # The store's errors are its own.
        raise _lost() from None


async def read_all(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """These tensors as arrays, with each read from the store or from its GPU."""
    arrays = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, DeviceTensor):
            arrays[name] = await asyncio.to_thread(tensor.to_host)
        elif isinstance(tensor, Stored):
            try:
                data = await asyncio.wrap_future(tensor.reference.future())
                if tensor.dtype.hasobject and math.prod(tensor.shape) > offload.MANY_VALUES:
                    arrays[name] = await offload.in_thread(tensor._view, data)
                else:
                    arrays[name] = tensor._view(data)
            except Exception:  # The store's errors are its own.
                raise _lost() from None
    return arrays


def _lost() -> RequestError:
    cause = "the replica that made it died, or the object store is full"
    return RequestError(f"a large tensor was lost: {cause}", Code.UNAVAILABLE)


def byte_size(tensor: Tensor) -> int:
    """The length of the tensor's binary form."""
    if tensor.dtype.hasobject and isinstance(tensor, np.ndarray):
        return sum(map(len, tensor.flat)) + _LENGTH.size * tensor.size
    return tensor.nbytes


def strings(values: Sequence[bytes], shape: Sequence[int]) -> Array:
    """A BYTES tensor."""
    array = np.empty(len(values), BYTES)
    if len(values) <= offload.CHUNK_VALUES:
        array[:] = values
    else:
        for target, chunk in zip(offload.chunks(array), offload.chunks(values), strict=True):
            target[:] = chunk
    return array.reshape(shape)


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"" if dtype.hasobject else 0, dtype)


def to_buffer(array: Array) -> Buffer:
    """The binary form: little-endian and row-major, with a 4-byte length before each string."""
    if array.dtype.hasobject:
        if array.size > offload.CHUNK_VALUES:  # One join would hold the GIL, and 80 bytes a part.
            return b"".join([to_buffer(chunk) for chunk in offload.chunks(array.ravel())])
        return b"".join([part for item in array.flat for part in (_LENGTH.pack(len(item)), item)])
    if array.nbytes < _COPY_BELOW_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_buffer(name: str, dtype: DType, shape: Sequence[int], data: Buffer) -> Array:
    """An array from its binary form. Numbers are read in place."""
    count = math.prod(shape)
    if dtype.hasobject:
        return strings(_split_strings(name, count, data), shape)
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            f"input {quote(name)} has {len(data)} bytes of data, but {DATATYPES[dtype]} "
            f"of shape {list(shape)} takes {count * dtype.itemsize}"
        )
    return np.ndarray(shape, dtype, data)


def _split_strings(name: str, count: int, data: Buffer) -> list[bytes]:
    items: list[bytes] = []
    end, size = 0, len(data)
    if count * _LENGTH.size <= size:
        while len(items) < count and end + _LENGTH.size <= size:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            items.append(bytes(data[start:end]))
    if len(items) != count or end != size:
        raise RequestError(
            f"input {quote(name)} has {size} bytes of data, which are not the {count} strings "
            "that its shape asks for, each after its 4-byte length"
        )
    return items
