"""Length-prefixed frames on a Unix socket. Each is preceded by its attachments, if it has any."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import numpy as np

from serve_app.core.tensors import Buffer

_LENGTH = struct.Struct("<Q")
_IS_ATTACHMENT = 2**63  # Added to its length.
_READ_BYTES = 64 * 1024
_KEEP_BYTES = 4 * 2**20  # A read buffer that has grown to this size is kept for the next frame.


class FrameReader(Protocol):
    def frame_received(self, frame: memoryview, attachments: Sequence[Buffer]) -> None:
        """Take a frame, whose memory is reused once this returns. The attachments' is not."""

    def socket_writable(self) -> None: ...

    def socket_closed(self) -> None: ...


class FrameSocket(asyncio.BufferedProtocol):
    """One end of a local link. If it was accepted, `identify` gets its first frame's text."""

    def __init__(
        self,
        reader: FrameReader | None = None,
        identify: Callable[[str, "FrameSocket"], FrameReader | None] | None = None,
    ) -> None:
        self._reader = reader
        self._identify = identify
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._filled = 0
        self._attachments: list[memoryview] = []
        self._missing: memoryview | None = None
        """The end of the last attachment, which is read straight into its place."""
        self._transport: asyncio.Transport
        self._duplicate: socket.socket | None = None
        self.writable = True
        """Whether the kernel has all that was written, which then outlives this process."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With the default size, a tensor of 600 KB takes three turns of both processes.
        raw = transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _KEEP_BYTES)
        self._transport.set_write_buffer_limits(0)
        if self._identify is None:
            self._duplicate = socket.socket(fileno=os.dup(raw.fileno()))
            self._duplicate.setblocking(False)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._missing or self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._missing:
            self._missing = self._missing[nbytes:] or None
            return
        buffer, start, filled = self._buffer, 0, self._filled + nbytes
        needed = _READ_BYTES
        while filled - start >= _LENGTH.size:
            size = _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if size >= _IS_ATTACHMENT:
                size -= _IS_ATTACHMENT
                end = min(start + size, filled)
                self._begin_attachment(size - _LENGTH.size, buffer[start + _LENGTH.size : end])
                start = end
                continue
            if start + size > filled:
                needed = max(size, _READ_BYTES)
                break
            self._received(buffer[start + _LENGTH.size : start + size])
            start += size
        if needed > len(buffer) or len(buffer) > max(needed, _KEEP_BYTES):
            self._buffer = memoryview(bytearray(needed))
        self._filled = filled - start
        if self._filled and (start or self._buffer is not buffer):
            self._buffer[: self._filled] = buffer[start:filled]

    def _begin_attachment(self, size: int, head: memoryview) -> None:
        attachment = np.empty(size, np.uint8).data  # A bytearray would be zeroed first.
        attachment[: len(head)] = head
        self._attachments.append(attachment)
        self._missing = attachment[len(head) :] or None

    def _received(self, frame: memoryview) -> None:
        attachments, self._attachments = self._attachments, []
        if self._reader is not None:
            self._reader.frame_received(frame, attachments)
        elif self._identify is not None:
            self._reader = self._identify(str(frame, "ascii"), self)
            self._identify = None
            if self._reader is None:
                self.close()

    def write(self, frame: bytes, attachments: Sequence[Buffer] = ()) -> None:
        parts: list[Buffer] = []
        for attachment in attachments:
            parts += (_LENGTH.pack(_IS_ATTACHMENT + len(attachment)), attachment)
        if not self._transport.is_closing():
            self._transport.writelines((*parts, _LENGTH.pack(len(frame)), frame))

    def close(self) -> None:
        self._transport.close()

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        if self._reader is not None:
            self._reader.socket_writable()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._duplicate is not None:
            # A failed write closes the transport, though a dead replica's last frames are unread.
            with self._duplicate as unread, contextlib.suppress(OSError):
                while nbytes := unread.recv_into(self.get_buffer(-1)):
                    self.buffer_updated(nbytes)
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.socket_closed()
