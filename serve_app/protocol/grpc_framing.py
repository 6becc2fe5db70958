"""gRPC over HTTP/2: length-prefixed messages, statuses and deadlines."""

import enum
import re
import struct
from typing import NamedTuple
from urllib.parse import quote_from_bytes

import numpy as np

from serve_app.core.errors import Code, RequestError
from serve_app.core.tensors import Buffer
from serve_app.protocol import compression

PREFIX = struct.Struct(">BI")
"""Before each message: whether it is compressed, and its length."""
LARGE_MESSAGE_BYTES = 64 * 1024
"""From this size on, a message gets a buffer of its own, and may be refused for want of room."""

Header = tuple[bytes, bytes]

_TIMEOUT = re.compile(rb"(\d{1,9})([HMSmun])")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# A status travels as a header, escaped to three times its size. Clients refuse more than 8 KiB.
_MAX_DETAIL_BYTES = 2500
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Status(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_STATUSES = {
    Code.INTERNAL: Status.INTERNAL,
    Code.NOT_FOUND: Status.NOT_FOUND,
    Code.INVALID_ARG: Status.INVALID_ARGUMENT,
    Code.UNAUTHENTICATED: Status.UNAUTHENTICATED,
    Code.UNAVAILABLE: Status.UNAVAILABLE,
    Code.UNSUPPORTED: Status.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: Status.ALREADY_EXISTS,
    Code.CANCELLED: Status.CANCELLED,
    Code.FORBIDDEN: Status.PERMISSION_DENIED,
    Code.RATE_LIMITED: Status.RESOURCE_EXHAUSTED,
}


class CallError(Exception):
    """Input after which a call cannot go on. Its args are a status and a message."""


def status_of(error: RequestError) -> Status:
    return _STATUSES.get(error.code, Status.UNKNOWN)


def trailers(status: Status, detail: str) -> list[Header]:
    text = detail.encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    # HTTP/2 allows no space at either end of a value.
    escaped = re.sub("^ | $", "%20", quote_from_bytes(text.encode(), _UNESCAPED))
    return [(b"grpc-status", b"%d" % status), (b"grpc-message", escaped.encode())]


def timeout_s(header: bytes) -> float:
    """The value of a grpc-timeout header, in seconds."""
    found = _TIMEOUT.fullmatch(header)
    if found is None:
        raise CallError(Status.INTERNAL, "the header grpc-timeout is malformed")
    return int(found[1]) * _UNITS_S[found[2]]


def decompress(coding: bytes | None, message: Buffer, limit: int) -> bytes:
    if coding is None or coding == b"identity":
        raise CallError(Status.INTERNAL, "a message is compressed, but no grpc-encoding says how")
    if coding not in compression.CODINGS:
        raise CallError(Status.UNIMPLEMENTED, "grpc-encoding must be gzip, deflate or identity")
    try:
        return compression.decompress(coding, message, limit)
    except compression.TooLargeError:
        raise _too_large("decompressed, the message", limit) from None
    except RequestError as error:
        raise CallError(Status.INTERNAL, str(error)) from None


def _too_large(what: str, limit: int) -> CallError:
    cause = f"{what} exceeds the limit of {limit} bytes (grpc_max_input_size)"
    return CallError(Status.RESOURCE_EXHAUSTED, cause)


class Message(NamedTuple):
    compressed: bool
    data: Buffer


class MessageReader:
    """Cuts a call's bytes into messages. A large one is gathered where its tensors will lie."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._unread = bytearray()
        self._large: Message | None = None
        self._unfilled = memoryview(b"")  # The rest of the large message's buffer.
        self.held_bytes = 0
        """How much has come that is not yet part of a message given out."""

    def feed(self, data: bytes) -> bool:
        """Take more bytes. Gives False if they only went into an unfinished large message."""
        size, unfilled = len(data), self._unfilled
        self.held_bytes += size
        if size < len(unfilled):
            unfilled[:size] = data
            self._unfilled = unfilled[size:]
            return False
        if unfilled:
            unfilled[:] = data[: len(unfilled)]
            self._unfilled = memoryview(b"")
        self._unread += data[len(unfilled) :]
        return True

    def next_message(self) -> Message | None:
        """The next message, if all of it has come. Raises CallError."""
        if self._large is not None:
            return None if self._unfilled else self._take_large(self._large)
        unread = self._unread
        if len(unread) < PREFIX.size:
            return None
        flag, length = PREFIX.unpack_from(unread)
        if flag > 1:
            raise CallError(Status.INTERNAL, "the bytes that were sent are not a gRPC message")
        if length > self._max_bytes:
            raise _too_large("the message", self._max_bytes)
        end = PREFIX.size + length
        if end > len(unread):
            if length >= LARGE_MESSAGE_BYTES:
                self._begin_large(flag == 1, length)
            return None
        message = Message(flag == 1, unread[PREFIX.size : end])
        del unread[:end]
        self.held_bytes -= end
        return message

    def _begin_large(self, compressed: bool, length: int) -> None:
        buffer = np.empty(length, np.uint8).data  # This touches no page before its data arrives.
        start = self._unread[PREFIX.size :]
        buffer[: len(start)] = start
        self._unread.clear()
        self._large, self._unfilled = Message(compressed, buffer), buffer[len(start) :]

    def _take_large(self, message: Message) -> Message:
        self._large = None
        self.held_bytes -= PREFIX.size + len(message.data)
        return message
