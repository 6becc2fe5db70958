"""Arrow's values as text and as JSON, with nothing lost."""

import base64
import math
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import compute


def _spelled(value: Any) -> str:
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


encode_json = msgspec.json.Encoder(enc_hook=_spelled, decimal_format="number").encode


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: Any) -> bool:
    is_fixed = pa.types.is_fixed_size_binary(kind)
    return is_fixed or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def as_text(values: Any) -> Any:
    """A list becomes JSON, and bytes base64. A float keeps its point."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_nested(kind):
        texts = [None if x is None else encode_json(x).decode() for x in for_json(values)]
    elif isinstance(kind, pa.BaseExtensionType):
        texts = [None if x is None else str(x) for x in values.to_pylist()]
    elif is_binary(kind):
        texts = [None if x is None else base64.b64encode(x).decode() for x in values.to_pylist()]
    elif pa.types.is_floating(kind):
        return compute.replace_substring_regex(values.cast(pa.string()), r"^(-?\d+)$", r"\1.0")
    else:
        return values.cast(pa.string())
    return pa.array(texts, pa.string())


def for_json(values: Any) -> list[Any]:
    """JSON has no number for NaN, which becomes null, nor for infinity, which becomes text."""
    if values.type == pa.time64("ns"):  # Python's time ends at microseconds.
        values = values.cast(pa.string())
    items: list[Any] = values.to_pylist()
    return list(map(_finite, items)) if _has_infinity(values) else items


def _has_infinity(values: Any) -> bool:
    kind = values.type
    if isinstance(values, pa.ChunkedArray):
        return any(map(_has_infinity, values.chunks))
    if pa.types.is_struct(kind):
        return any(map(_has_infinity, values.flatten()))
    if pa.types.is_map(kind):
        return _has_infinity(values.items)
    if pa.types.is_nested(kind):
        return _has_infinity(values.flatten())
    return bool(pa.types.is_floating(kind) and compute.is_inf(values.cast(pa.float64())).true_count)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value
