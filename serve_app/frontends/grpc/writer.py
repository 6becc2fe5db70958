"""The sending side of a gRPC connection: from calls' responses to the socket."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from serve_app.core.tensors import Buffer
from serve_app.frontends.grpc import http2
from serve_app.frontends.port import Port
from serve_app.protocol.grpc_framing import LARGE_MESSAGE_BYTES, PREFIX, Header

_PIECE_BYTES = 256 * 1024
"""HTTP/2 gets a large message in pieces of this size, so that its copies stay in cache."""
_PIECES_IN_A_TURN = 16


@dataclass(slots=True)
class _Backlog:
    """What a stream has yet to give to HTTP/2."""

    parts: deque[memoryview] = field(default_factory=deque)
    nbytes: int = 0
    trailers: Sequence[Header] | None = None


class ResponseWriter:
    def __init__(
        self,
        port: Port,
        session: http2.Http2Session,
        transport: asyncio.Transport,
        flush_soon: Callable[[], None],
    ) -> None:
        self._port = port
        self._session = session
        self._transport = transport
        self._flush_soon = flush_soon
        self._backlogs: dict[int, _Backlog] = {}
        self._waiting: dict[int, Callable[[], None]] = {}
        self.paused = False
        """Whether the socket takes no more for now."""
        self.unsent_bytes = 0
        """Its share of the port's bytes in flight."""

    def send(
        self,
        stream: int,
        headers: Sequence[Header] | None,
        message: Sequence[Buffer],
        compressed: bool = False,
        trailers: Sequence[Header] | None = None,
    ) -> None:
        """Queue a message, which is given in parts, with what comes before and after it."""
        length = sum(map(len, message))
        parts = (PREFIX.pack(compressed, length), *message)
        if length < LARGE_MESSAGE_BYTES and stream not in self._backlogs:
            self._session.send(stream, headers, b"".join(parts), trailers)
        else:
            self._session.send(stream, headers, b"", None)
            backlog = self._backlogs.setdefault(stream, _Backlog())
            backlog.parts.extend(map(memoryview, parts))
            backlog.nbytes += PREFIX.size + length
            backlog.trailers = trailers
            self._count_unsent(self.unsent_bytes + length)
        self._flush_soon()

    def send_trailers(self, stream: int, trailers: Sequence[Header]) -> None:
        if stream in self._backlogs:
            self._backlogs[stream].trailers = trailers
        else:
            self._session.send(stream, None, b"", trailers)
        self._flush_soon()

    def queued_bytes(self, stream: int) -> int:
        backlog = self._backlogs.get(stream)
        return self._session.queued_bytes(stream) + (backlog.nbytes if backlog else 0)

    def is_behind(self, stream: int) -> bool:
        return stream in self._backlogs or self._session.queued_bytes(stream) >= _PIECE_BYTES

    def when_sent(self, stream: int, callback: Callable[[], None]) -> None:
        """Call this once all that the stream has queued is with the socket."""
        self._waiting[stream] = callback

    def forget(self, stream: int) -> None:
        self._backlogs.pop(stream, None)
        self._waiting.pop(stream, None)

    def flush(self) -> bool:
        """Write what flow control and the socket allow. Gives whether any of it was a message."""
        wrote_data = False
        for _ in range(_PIECES_IN_A_TURN):
            if self.paused:
                break
            fed = bool(self._backlogs) and self._feed_pieces()
            queued = self._session.queued_bytes()
            self.write_frames()
            has_moved = self._session.queued_bytes() < queued
            wrote_data |= has_moved
            if not (self._backlogs and (fed or has_moved)):
                break
        else:
            self._flush_soon()  # Other connections get their turn first.
        backlog_bytes = (
            sum(each.nbytes for each in self._backlogs.values()) if self._backlogs else 0
        )
        self._count_unsent(backlog_bytes + self._session.queued_bytes())
        if self._waiting and not self.paused:
            self._call_waiting()
        return wrote_data

    def write_frames(self) -> None:
        if (data := self._session.bytes_to_send()) and not self._transport.is_closing():
            self._transport.write(data)

    def _feed_pieces(self) -> bool:
        """Give HTTP/2 the next piece of each large response that flow control does not hold."""
        fed = False
        for stream, backlog in list(self._backlogs.items()):
            if self._session.queued_bytes(stream):
                continue
            fed, room = True, _PIECE_BYTES
            while backlog.parts and room:
                part = backlog.parts.popleft()
                if len(part) > room:
                    backlog.parts.appendleft(part[room:])
                    part = part[:room]
                self._session.send(stream, None, part.tobytes(), None)
                room -= len(part)
                backlog.nbytes -= len(part)
            if not backlog.parts:
                self._session.send(stream, None, b"", backlog.trailers)
                del self._backlogs[stream]
        return fed

    def _call_waiting(self) -> None:
        sent = [stream for stream in self._waiting if not self.queued_bytes(stream)]
        # Taken out first, since a callback may queue more on any stream.
        for callback in [self._waiting.pop(stream) for stream in sent]:
            callback()

    def _count_unsent(self, nbytes: int) -> None:
        self._port.in_flight += nbytes - self.unsent_bytes
        self.unsent_bytes = nbytes

    def close(self) -> None:
        self._backlogs.clear()
        self._waiting.clear()
        self._count_unsent(0)
