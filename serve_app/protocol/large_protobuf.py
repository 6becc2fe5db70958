"""Parses a large protobuf message in chunks, so that no call holds the GIL for long.

Merging the parts of a message one after another gives what parsing it whole would.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.protocol.grpc_wire import WITH_LENGTH, field_start, read_varint

_VARINT = 0
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_FLOATS = (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_CONTENTS = "InferTensorContents"


def merge(message: Any, data: memoryview) -> None:
    """Like `message.MergeFromString(data)`."""
    merged = 0
    for start, content, end in _fields(data):
        if end - merged <= offload.CHUNK_BYTES:
            continue
        _merge_chunk(message, data[merged:start])
        merged = start
        if end - content > offload.CHUNK_BYTES and _merge_field(
            message, data[start], data[content:end]
        ):
            merged = end
    _merge_chunk(message, data[merged:])


def _fields(data: memoryview) -> Iterator[tuple[int, int, int]]:
    """Where each field starts, its content starts, and it ends, up to any that is malformed."""
    end = 0
    while end < len(data):
        start = end
        content, tag = read_varint(data, start)
        if tag is None:
            return
        size = _FIXED_BYTES.get(tag & 7)
        if tag & 7 == WITH_LENGTH:
            content, size = read_varint(data, content)
        elif tag & 7 == _VARINT:
            content, size = read_varint(data, content, 10)[0], 0
        if size is None or (end := content + size) > len(data):
            return
        yield start, content, end


def _merge_chunk(message: Any, data: memoryview) -> None:
    offload.stop_if_abandoned()
    message.MergeFromString(data)
    if message.DESCRIPTOR.name != _CONTENTS:
        repeated = (field.name for field in message.DESCRIPTOR.fields if _is_repeated(field))
        if sum(len(getattr(message, name)) for name in repeated) > offload.MAX_MEMBERS:
            raise RequestError(
                f"the request has more than {offload.MAX_MEMBERS} parameters and other fields"
            )


def _merge_field(message: Any, tag: int, content: memoryview) -> bool:
    """Merge a long field, if it is one that can be cut: a message, or packed numbers."""
    field = message.DESCRIPTOR.fields_by_number.get(tag >> 3) if tag < 0x80 else None
    if field is None or field.type in _TEXTS:
        return False
    if field.message_type is not None:
        if field.message_type.GetOptions().map_entry:
            return False
        inner = getattr(message, field.name)
        merge(inner.add() if _is_repeated(field) else inner, content)
        return True
    while content:
        size = offload.CHUNK_BYTES
        if field.type not in _FLOATS and size < len(content):
            size = read_varint(content, size, 10)[0]  # On to the end of a number.
        chunk, content = content[:size], content[size:]
        _merge_chunk(message, memoryview(field_start(tag, len(chunk)) + chunk))
    return True


def _is_repeated(field: Any) -> bool:
    # Newer releases of protobuf deprecate `label`, and older ones lack `is_repeated`.
    return isinstance(field.default_value, list)
