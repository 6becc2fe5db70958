"""Changing the datatype of an array, but never its values."""

from typing import Any

import numpy as np

from serve_app.core.tensors import DATATYPES, MISSING_TEXT, Array, DType, strings
from serve_app.core.values import is_missing


def exact_cast(array: Array, dtype: DType) -> Array | None:
    """A copy of an array of numbers in that dtype, or None if a value would change."""
    if array.dtype == dtype:
        return array.copy()
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        returns = (cast.astype(array.dtype) == array) & ((cast < 0) == (array < 0))
        stays_missing = (cast != cast) & (array != array)
    return cast if (returns | stays_missing).all() else None


def rounded(array: Array, dtype: DType) -> Array | None:
    """An array of floats at another precision, or None if a value is too large for that."""
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, order="C")
    return cast if (np.isinf(cast) == np.isinf(array)).all() else None


def as_array(result: Any) -> Array:
    """What a library returned, as an array of numbers if it is all numbers, or else of objects."""
    if getattr(result, "ndim", 0) == 2 and len(set(getattr(result, "dtypes", ()))) > 1:
        result = result.astype(object)  # pandas would make floats of a column of integers.
    array = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind != "O":
        return array.astype(object if array.dtype.kind == "S" else str).astype(object)
    items = array.ravel().tolist()
    if any(isinstance(item, str | bytes) for item in items):
        return array
    numbers = np.array([np.nan if is_missing(item) else item for item in items])
    if numbers.dtype.kind not in "biuf":
        return array
    pairs = zip(numbers.ravel().tolist(), items, strict=False)
    if numbers.ndim == 1 and not all(is_missing(item) or number == item for number, item in pairs):
        return array  # Large whole numbers beside fractions.
    return numbers.reshape((*array.shape, *numbers.shape[1:]))


def as_text(array: Array) -> Array:
    """A BYTES tensor. A number is printed with all its digits."""
    return strings(list(map(_encoded, array.ravel().tolist())), array.shape)


def _encoded(item: Any) -> bytes:
    if is_missing(item):
        return MISSING_TEXT
    return item if isinstance(item, bytes) else str(item).encode()


def datatype_for(dtype: Any) -> str:
    """The protocol's datatype for NumPy's. Whatever is no number travels as text."""
    dtype = np.dtype(dtype)
    return DATATYPES[dtype] if dtype.kind in "biuf" else "BYTES"


def widest_datatype(array: Array) -> str:
    """The datatype that holds any value of this array's kind."""
    if array.dtype == np.uint64:
        return "UINT64"
    return {"b": "BOOL", "i": "INT64", "u": "INT64", "f": "FP64"}.get(array.dtype.kind, "BYTES")
