"""Tensors from lists of values, as JSON and gRPC's typed contents carry them."""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from serve_app.core.errors import RequestError, quote
from serve_app.core.long_array import LongArray, long_array
from serve_app.core.tensors import (
    BF16,
    BYTES,
    DATATYPES,
    DTYPES,
    MISSING_TEXT,
    Array,
    DType,
    strings,
)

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
    if long := long_array(data):
        return from_chunks(name, dtype, shape, lambda: _flat_chunks(name, dtype, long, 0))
    return from_values(name, dtype, shape, _flatten(name, dtype, data, 0))


def _flat_chunks(name: str, dtype: DType, data: LongArray, depth: int) -> Iterator[list[Any]]:
    for chunk in data.chunks():
        if inner := long_array(chunk[0]):
            yield from _flat_chunks(name, dtype, inner, depth + 1)
        else:
            yield _flatten(name, dtype, chunk, depth)


def _flatten(name: str, dtype: DType, data: list[Any], depth: int) -> list[Any]:
    """The values, of the datatype's kind, in a list that lies `depth` deep in an input's data."""
    list_type, allowed, _ = _KINDS[dtype.kind]
    for _ in range(depth, _MAX_NESTING):
        try:
            values: list[Any] = msgspec.convert(data, list_type)
            break
        except msgspec.ValidationError:
            if not any(type(item) is list for item in data):
                if wrong := [item for item in data if type(item) not in allowed]:
                    raise _wrong_kind(name, dtype, wrong[0]) from None
                cause = f"is {DATATYPES[dtype]} and has too large a value"
                raise RequestError(f"input {name!r} {cause}") from None
            data = [leaf for item in data for leaf in (item if type(item) is list else (item,))]
    else:
        raise _too_deep(name)
    return [value.encode() for value in values] if dtype is BYTES else values


@functools.lru_cache(maxsize=1024)
def _packer(dtype: DType, count: int) -> tuple[Callable[[Any], bool], Callable[..., bytes]]:
    allowed = frozenset(_KINDS[dtype.kind][1])
    return allowed.issuperset, struct.Struct(f"<{count}{_CODES[dtype]}").pack


def from_values(name: str, dtype: DType, shape: Sequence[int], values: Sequence[Any]) -> Array:
    """A tensor from flat values of the right kind, each of which must fit the datatype."""
    if len(values) != math.prod(shape):
        raise _wrong_count(name, shape, len(values))
    if dtype is BYTES:
        return strings(values, shape)
    try:
        return np.ndarray(shape, dtype, _pack(dtype, values))
    except (OverflowError, struct.error):
        raise _out_of_range(name, dtype, [values]) from None


def from_chunks(
    name: str, dtype: DType, shape: Sequence[int], chunks: Callable[[], Iterable[Sequence[Any]]]
) -> Array:
    """Like `from_values`, for values that are too many to be Python objects all at once."""
    texts: list[bytes] = []
    packed = bytearray()  # It grows with the values, since the shape may claim any size.
    count, in_range = 0, True
    for chunk in chunks():
        count += len(chunk)
        if count > math.prod(shape):
            continue
        if dtype is BYTES:
            texts += chunk
            continue
        try:
            packed += _pack(dtype, chunk)
        except (OverflowError, struct.error):
            in_range = False
    if count != math.prod(shape):
        raise _wrong_count(name, shape, count)
    if not in_range:
        raise _out_of_range(name, dtype, chunks())
    return strings(texts, shape) if dtype is BYTES else np.ndarray(shape, dtype, packed)


def _pack(dtype: DType, values: Sequence[Any]) -> bytes:
    if dtype is BF16:
        return _to_bf16(values).tobytes()
    # Unlike NumPy, struct refuses a float that is too large for its type.
    return struct.pack(f"<{len(values)}{_CODES[dtype]}", *values)


def _wrong_count(name: str, shape: Sequence[int], count: int) -> RequestError:
    return RequestError(
        f"input {name!r} has {count} values, but its shape {list(shape)} holds {math.prod(shape)}"
    )


def _out_of_range(name: str, dtype: DType, chunks: Iterable[Sequence[Any]]) -> RequestError:
    ends = []
    for chunk in chunks:
        if finite := [value for value in chunk if type(value) is int or math.isfinite(value)]:
            ends += [min(finite), max(finite)]
    return RequestError(
        f"input {name!r} has a value that {DATATYPES[dtype]} cannot hold: "
        f"its values span {quote(min(ends))} to {quote(max(ends))}"
    )


def _to_bf16(values: Sequence[float]) -> Array:
    with np.errstate(over="ignore"):
        array = np.array(values, BF16)
    if (np.isinf(array) != np.isinf(values)).any():
        raise OverflowError
    return array


def is_missing(value: Any) -> bool:
    """Whether an object is None, NaN, or pandas's NA or NaT."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def from_table_json(name: str, dtype: DType, shape: Sequence[int], data: list[Any]) -> Array:
    """Like `from_json`, but null is a missing value, and 2.0 or true will do for 2 or 1.

    Only floats have a missing number, so whole numbers with a gap become FP64.
    """
    try:
        return from_json(name, dtype, shape, data)
    except RequestError as error:
        refusal = error.with_traceback(None)
    carrier = dtype if dtype is BYTES or dtype.kind in "fV" else DTYPES["FP64"]

    def cell(value: Any) -> Any:
        if value is None:
            return MISSING_TEXT if dtype is BYTES else math.nan
        if dtype is BYTES and type(value) is str:
            return value.encode()
        if dtype is BYTES or type(value) not in (bool, int, float):
            raise _wrong_kind(name, dtype, value)
        if carrier is not dtype and not _holds(dtype, value):
            raise refusal
        return value

    return from_chunks(name, carrier, shape, lambda: _cells(name, data, cell, 0))


def _holds(dtype: DType, number: float) -> bool:
    """Whether a number is one of a dtype of integers or booleans, and of FP64 too."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(least <= number <= most and number == int(number) == float(number))


def _cells(
    name: str, data: list[Any], cell: Callable[[Any], Any], depth: int
) -> Iterator[list[Any]]:
    if depth >= _MAX_NESTING:
        raise _too_deep(name)
    long = long_array(data)
    for chunk in long.chunks() if long else [data]:
        if not any(type(item) is list for item in chunk):
            yield list(map(cell, chunk))
            continue
        for item in chunk:
            yield from _cells(name, item if type(item) is list else [item], cell, depth + 1)


def _wrong_kind(name: str, dtype: DType, value: Any) -> RequestError:
    cause = f"takes {_KINDS[dtype.kind][2]}, not {quote(value)}"
    return RequestError(f"input {name!r} is {DATATYPES[dtype]} and {cause}")


def _too_deep(name: str) -> RequestError:
    return RequestError(f"the data of input {name!r} is nested more than {_MAX_NESTING} deep")
