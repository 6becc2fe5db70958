"""Length-prefixed frames on a socket. Each is preceded by its attachments, if it has any."""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import numpy as np

from serve_app.core.tensors import Buffer

SECRET_BYTES = 32
_LENGTH = struct.Struct("<Q")
_IS_ATTACHMENT = 2**63  # Added to its length.
_FIRST_READ_BYTES, _READ_BYTES = 4 * 1024, 64 * 1024
"""The read buffer starts small, since most of a large cluster's sockets carry little."""
_KEEP_BYTES = 4 * 2**20  # A read buffer that has grown to this size is kept for the next frame.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class FrameReader(Protocol):
    def frame_received(self, frame: memoryview, attachments: Sequence[Buffer]) -> None:
        """Take a frame, whose memory is reused once this returns. The attachments' is not."""

    def socket_writable(self) -> None: ...

    def socket_closed(self) -> None: ...


Identify = Callable[[bytes, "FrameSocket"], FrameReader | None]
"""Gets the other end's secret, or no bytes if it hung up first. Gives None to refuse it."""


class FrameSocket(asyncio.BufferedProtocol):
    """One end of a Unix or TCP socket. Each end first sends a secret of `SECRET_BYTES`.

    Until `identify` has accepted the other end's, nothing more is read, and no buffer is made.
    """

    def __init__(self, identify: Identify) -> None:
        self._identify: Identify | None = identify
        self._reader: FrameReader | None = None
        self._buffer = memoryview(bytearray(SECRET_BYTES))
        self._missing: memoryview | None = self._buffer
        """The rest of the secret or of the last attachment. It is read straight into its place."""
        self._filled = 0
        self._attachments: list[memoryview] = []
        self._transport: asyncio.Transport | None = None
        self._duplicate: socket.socket | None = None
        self.is_local = False
        self.has_read = False
        """Set by each read. Whoever watches for silence clears it."""
        self.writable = True
        """Whether the kernel has all that was written."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        raw = transport.get_extra_info("socket")
        self.is_local = raw.family == socket.AF_UNIX
        if self.is_local:  # Or a tensor of 600 KB takes three turns of both processes.
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _KEEP_BYTES)
        if transport.get_extra_info("ssl_object") is None:  # TLS would pause at every write.
            self._transport.set_write_buffer_limits(0)
        if self._identify is None:  # It was closed during the handshake of TLS.
            self.close()

    def send_secret(self, secret: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(secret)

    def read_to_the_end(self) -> None:
        """A failed write closes the transport, though a dead process's last frames are unread."""
        assert self._transport is not None
        raw = self._transport.get_extra_info("socket")
        self._duplicate = socket.socket(fileno=os.dup(raw.fileno()))
        self._duplicate.setblocking(False)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._missing or self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self.has_read = True
        if self._missing:
            self._missing = self._missing[nbytes:] or None
            if self._missing is None and self._reader is None:
                self._check_secret()
            return
        buffer, start, filled = self._buffer, 0, self._filled + nbytes
        needed = _READ_BYTES if filled == len(buffer) else 0
        while filled - start >= _LENGTH.size:
            size = _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if size >= _IS_ATTACHMENT:
                size -= _IS_ATTACHMENT
                end = min(start + size, filled)
                self._begin_attachment(size - _LENGTH.size, buffer[start + _LENGTH.size : end])
                start = end
                continue
            if start + size > filled:
                needed = max(size, needed)
                break
            if size > _LENGTH.size and self._reader is not None:  # Not a heartbeat.
                attachments, self._attachments = self._attachments, []
                frame = buffer[start + _LENGTH.size : start + size]
                self._reader.frame_received(frame, attachments)
            start += size
        if needed > len(buffer) or len(buffer) > max(needed, _KEEP_BYTES):
            self._buffer = memoryview(bytearray(max(needed, _READ_BYTES)))
        self._filled = filled - start
        if self._filled and (start or self._buffer is not buffer):
            self._buffer[: self._filled] = buffer[start:filled]

    def _check_secret(self) -> None:
        identify, self._identify = self._identify, None
        self._reader = identify(bytes(self._buffer), self) if identify else None
        if self._reader is None:
            self._missing = self._buffer  # TLS may have more that it has decrypted.
            self.close()
        else:
            self._buffer = memoryview(bytearray(_FIRST_READ_BYTES))

    def _begin_attachment(self, size: int, head: memoryview) -> None:
        attachment = np.empty(size, np.uint8).data  # A bytearray would be zeroed first.
        attachment[: len(head)] = head
        self._attachments.append(attachment)
        self._missing = attachment[len(head) :] or None

    def write(self, frame: bytes, attachments: Sequence[Buffer] = ()) -> None:
        """An empty frame is a heartbeat, which the other end reads and drops."""
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if not attachments:
            transport.write(_LENGTH.pack(len(frame)) + frame)
            return
        parts: list[Buffer] = []
        for attachment in attachments:
            parts += (_LENGTH.pack(_IS_ATTACHMENT + len(attachment)), attachment)
        transport.writelines((*parts, _LENGTH.pack(len(frame)), frame))

    @property
    def unanswered_tries(self) -> int:
        """How often TCP has sent in vain. A busy process's kernel still answers. Only on Linux."""
        if self._transport is None or self._transport.is_closing() or sys.platform != "linux":
            return 0
        raw = self._transport.get_extra_info("socket")
        _, _, retransmits, probes = raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return int(max(retransmits, probes))

    def close(self) -> None:
        """What TCP has not delivered is dropped, or it could arrive when a partition has ended."""
        transport, self._identify = self._transport, None
        if transport is None or transport.is_closing():
            return
        if self.is_local:
            transport.close()
            return
        if (raw := transport.get_extra_info("socket")) is not None:
            with contextlib.suppress(OSError):  # The other end has reset it already.
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        transport.abort()

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        if self._reader is not None:
            self._reader.socket_writable()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._duplicate is not None:
            with self._duplicate as unread, contextlib.suppress(OSError):
                while nbytes := unread.recv_into(self.get_buffer(-1)):
                    self.buffer_updated(nbytes)
        reader, self._reader, self._transport = self._reader, None, None
        if reader is not None:
            reader.socket_closed()
        elif self._identify is not None:
            self._identify(b"", self)
