"""Triton's helpers for datatypes and strings."""

from typing import Any

import numpy as np

from serve_app.core import tensors
from serve_app.core.tensors import DTYPES, Array

# The protocol's datatypes are listed in the order of Triton's numbers for them.
_NUMPY_TYPES = {number: dtype.type for number, dtype in enumerate(DTYPES.values(), start=1)}
_NUMBERS = {np.dtype(kind): number for number, kind in _NUMPY_TYPES.items()}

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}": dtype.type
    for name, dtype in DTYPES.items()
} | {"TYPE_BOOL": bool}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMPY_TYPES.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return _NUMBERS.get(tensors.BYTES if dtype.kind in "SU" else dtype)


def as_strings(array: Array) -> Array:
    """A BYTES tensor from an array of anything. What is not `bytes` is printed, as UTF-8."""
    items = array.ravel().tolist()
    encoded = [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in items]
    return tensors.strings(encoded, array.shape)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    if input_tensor.dtype.kind not in "OSU":
        return None
    return bytes(tensors.to_buffer(as_strings(input_tensor)))


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    data = bytes(encoded_tensor)
    items, start = [], 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        items.append(data[start + 4 : end])
        start = end
    return tensors.strings(items, [len(items)])
