"""Tensors from lists of values, as JSON and gRPC's typed contents carry them."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from serve_app.core.errors import RequestError, quote
from serve_app.core.tensors import BF16, BYTES, DATATYPES, Array, DType, strings

_MAX_NESTING = 33  # The highest rank, and the batch dimension.
_FEW_VALUES = 256  # Up to here, looking at each costs less than setting msgspec to work.
_CODES = dict(zip(DATATYPES, "?BHIQbhiqefd", strict=False))  # struct's, in the same order.
_KINDS: dict[str, tuple[Any, tuple[type, ...], str]] = {
    "b": (list[bool], (bool,), "true or false"),
    "i": (list[int], (int,), "whole numbers"),
    "u": (list[int], (int,), "whole numbers"),
    "f": (list[float], (int, float), "numbers"),
    "V": (list[float], (int, float), "numbers"),  # BF16
    "O": (list[str], (str,), "strings"),
}


def from_json(name: str, dtype: DType, shape: Sequence[int], data: list[Any]) -> Array:
    """A tensor from JSON values, flat or nested. NumPy alone would take 1.5 or "1" for 1."""
    if len(data) <= _FEW_VALUES and dtype in _CODES:
        are_allowed, pack = _packer(dtype, len(data))
        if are_allowed(map(type, data)) and len(data) == math.prod(shape):
            try:
                return np.ndarray(shape, dtype, pack(*data))
            except (OverflowError, struct.error):
                pass  # The long way names the cause.
    list_type, allowed, wanted = _KINDS[dtype.kind]
    for _ in range(_MAX_NESTING):
        try:
            values = msgspec.convert(data, list_type)
            break
        except msgspec.ValidationError:
            if not any(type(item) is list for item in data):
                wrong = [item for item in data if type(item) not in allowed]
                cause = "has too large a value"
                if wrong:
                    cause = f"takes {wanted}, not {quote(wrong[0])}"
                raise RequestError(f"input {name!r} is {DATATYPES[dtype]} and {cause}") from None
            data = [leaf for item in data for leaf in (item if type(item) is list else (item,))]
    else:
        raise RequestError(f"the data of input {name!r} is nested more than {_MAX_NESTING} deep")
    if dtype is BYTES:
        values = [value.encode() for value in values]
    return from_values(name, dtype, shape, values)


@functools.lru_cache(maxsize=1024)
def _packer(dtype: DType, count: int) -> tuple[Callable[[Any], bool], Callable[..., bytes]]:
    allowed = frozenset(_KINDS[dtype.kind][1])
    return allowed.issuperset, struct.Struct(f"<{count}{_CODES[dtype]}").pack


def from_values(name: str, dtype: DType, shape: Sequence[int], values: Sequence[Any]) -> Array:
    """A tensor from flat values of the right kind, each of which must fit the datatype."""
    if len(values) != math.prod(shape):
        raise RequestError(
            f"input {name!r} has {len(values)} values, "
            f"but its shape {list(shape)} holds {math.prod(shape)}"
        )
    if dtype is BYTES:
        return strings(values, shape)
    try:
        if dtype is BF16:
            return _to_bf16(values).reshape(shape)
        # Unlike NumPy, struct refuses a float that is too large for its type.
        return np.ndarray(shape, dtype, struct.pack(f"<{len(values)}{_CODES[dtype]}", *values))
    except (OverflowError, struct.error):
        finite = [value for value in values if type(value) is int or math.isfinite(value)]
        raise RequestError(
            f"input {name!r} has a value that {DATATYPES[dtype]} cannot hold: "
            f"its values span {quote(min(finite))} to {quote(max(finite))}"
        ) from None


def _to_bf16(values: Sequence[float]) -> Array:
    with np.errstate(over="ignore"):
        array = np.array(values, BF16)
    if (np.isinf(array) != np.isinf(values)).any():
        raise OverflowError
    return array
