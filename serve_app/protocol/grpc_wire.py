"""The two fields of gRPC's inference messages that hold tensors, in protobuf's wire format.

Protobuf would copy a tensor twice on its way in and three times on its way out. So Manta takes
these fields out before parsing, and puts them in after serializing.
"""

from collections.abc import Sequence

from serve_app.core import offload
from serve_app.core.tensors import Buffer

WITH_LENGTH = 2
_RAW_INPUT, RAW_OUTPUT, INFER_RESPONSE = (number << 3 | WITH_LENGTH for number in (7, 6, 2))
OUTPUT = CONTENTS = 5 << 3 | WITH_LENGTH
_MAX_FIELDS = 4096


def without_raw_inputs(data: Buffer) -> tuple[Buffer, Sequence[Buffer] | None]:
    """A `ModelInferRequest` less its `raw_input_contents`, and views of those.

    Whatever is unusual is left whole, for protobuf to read or to refuse.
    """
    view, end = memoryview(data), 0
    rest: list[memoryview] = []
    raw: list[memoryview] = []
    for _ in range(_MAX_FIELDS):
        if end == len(data):
            if sum(map(len, rest)) > offload.LARGE_BYTES:
                offload.leave_loop()
                return (b"".join(rest) if raw else data), raw
            return b"".join(rest), raw
        start, tag = end, data[end]
        if tag >= 0x80 or tag & 7 != WITH_LENGTH:
            break
        content, length = read_varint(view, start + 1)
        if length is None or (end := content + length) > len(data):
            break
        if tag == _RAW_INPUT:
            raw.append(view[content:end])
        else:
            rest.append(view[start:end])
    return data, None


def read_varint(data: memoryview, start: int, max_bytes: int = 5) -> tuple[int, int | None]:
    """Gives where a varint ends, and its value or None if it is malformed."""
    if start < len(data) and data[start] < 0x80:
        return start + 1, data[start]
    value = 0
    for index, byte in enumerate(data[start : start + max_bytes]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return start + index + 1, value
    return start, None


def field_start(tag: int, length: int) -> bytes:
    """What comes before a field's content. Fields may follow one another in any order."""
    start = [tag]
    while length >= 0x80:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*start, length))
