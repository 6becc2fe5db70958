"""One HTTP/1.1 connection: it hands its requests over one at a time, and writes their answers."""

import asyncio
import functools
import socket
from collections import deque
from collections.abc import Callable, Sequence
from http import HTTPStatus
from itertools import islice
from typing import Literal, cast

from serve_app.config.settings import Settings
from serve_app.core.tensors import Buffer
from serve_app.frontends.http.exchange import JSON, Exchange, Sent, error_body
from serve_app.frontends.http.parser import RefusedError, RequestParser
from serve_app.frontends.http.port import LARGE_BODY_BYTES, NO_ROOM, HttpPort
from serve_app.frontends.http.state import TRANSITIONS, Event, State
from serve_app.frontends.listener import skip_close_notify
from serve_app.frontends.port import PROGRESS_BYTES

_LINGER_S = 10
_PROBE_S = 0.05
_TLS_PIECE_BYTES = 2**20
_READS_REQUESTS = (State.OPEN, State.DRAINING)
_VERSION = b"HTTP/1.1 "
_STATUS_LINES = {s.value: b"%b%d %b\r\n" % (_VERSION, s, s.phrase.encode()) for s in HTTPStatus}

Handle = Callable[[Exchange], None]
Phase = Literal["idle", "receiving", "working"]


@functools.lru_cache(maxsize=1024)
def _head(status: int, headers: bytes, length: int | None, last: bool) -> bytes:
    if length is not None:
        headers += b"Content-Length: %d\r\n" % length
    connection = b"close" if last else b"keep-alive"
    return b"%b%bConnection: %b\r\n\r\n" % (_STATUS_LINES[status], headers, connection)


class _StallTimer:
    """Finds a stalled connection by its progress between checks, with no timer per request."""

    __slots__ = ("_phase", "_since", "moved")

    def __init__(self) -> None:
        self.moved = PROGRESS_BYTES
        """Bytes of progress since the last check that found enough."""
        self._phase: Phase = "idle"
        self._since = 0.0

    def is_too_slow(self, phase: Phase, now: float, settings: Settings) -> bool:
        if self.moved >= PROGRESS_BYTES or phase != self._phase:
            self.moved, self._phase, self._since = 0, phase, now
        limit = settings.idle_timeout_secs if phase == "idle" else settings.client_timeout_secs
        return phase != "working" and now - self._since >= limit


class HttpConnection(asyncio.BufferedProtocol):
    def __init__(
        self, port: HttpPort, admit: Callable[[], Handle], connections: set["HttpConnection"]
    ) -> None:
        """`admit` is called once any TLS handshake is over, and gives what takes the requests."""
        self._port = port
        self._admit = admit
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._state = State.OPEN
        self._waiting: deque[Exchange] = deque()
        self._current: Exchange | None = None
        self._refusal: tuple[int, str] | None = None
        self._parser = RequestParser(port, self, self._waiting)
        self._stall_timer = _StallTimer()
        self._unsent_bytes = 0  # Its share of the port's bytes in flight.
        self._writable = asyncio.Event()
        self._writable.set()

    def _transition(self, event: Event) -> None:
        self._state = TRANSITIONS.get((self._state, event), self._state)

    # Reading.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handle = self._admit()
        self._connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._parser.get_buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self._state not in _READS_REQUESTS:
            return
        self._stall_timer.moved += nbytes
        try:
            self._parser.buffer_updated(nbytes)
        except RefusedError as error:
            self._refuse(*error.args)
        self._advance()
        if self._waiting:
            self._limit_read_ahead()

    def _refuse(self, status: int, message: str) -> None:
        self._transition(Event.BAD_REQUEST)
        self._parser.drop_incoming()
        self._refusal = status, message
        self._waiting.append(Exchange(self))

    def _advance(self) -> None:
        """Hand over the next request if the last is answered, and the client keeps up."""
        while self._current is None and self._writable.is_set():
            if not self._waiting:
                self._ask_for_body()
                return
            exchange = self._current = self._waiting.popleft()
            if self._refusal is None or self._waiting:
                self._handle(exchange)
            else:
                exchange.fail(*self._refusal)

    def _ask_for_body(self) -> None:
        incoming = self._parser.incoming
        if incoming is not None and incoming.expects_continue and not self._transport.is_closing():
            incoming.expects_continue = False
            self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def _resume(self) -> None:
        if not self._transport.is_closing():
            self._advance()
            self._limit_read_ahead()

    def _limit_read_ahead(self) -> None:
        """Read a little ahead, since a client's leaving shows only after all that it sent."""
        if self._state is State.HALF_CLOSED or self._transport.is_closing():
            return
        if sum(len(each.body) + 1024 for each in islice(self._waiting, 64)) >= LARGE_BODY_BYTES:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def eof_received(self) -> bool:
        """Gives whether the transport stays open, for the answers that are owed."""
        self._transition(Event.END_OF_INPUT)
        self._parser.drop_incoming()
        # TLS has no half-close: there the client has left.
        if not self._transport.can_write_eof() or not (self._current or self._waiting):
            return False
        if self._current is not None and self._current.sent is Sent.HEAD:
            self._transport.abort()  # In a stream, nothing harmless can be sent as a probe.
        else:
            self._detect_disconnect()
        return True

    def _detect_disconnect(self) -> None:
        """Tell a half-close from a disconnect, by sending the start of the status line early.

        A client that has left answers with a reset.
        """
        if self._transport.is_closing():
            return
        if self._current is not None and self._current.sent is Sent.NOTHING:
            self._current.sent = Sent.VERSION
            self._transport.write(_VERSION)
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            self._loop.call_later(_PROBE_S, self._detect_disconnect)

    def connection_lost(self, exc: Exception | None) -> None:
        self._state = State.CLOSED
        self._connections.discard(self)
        self._port.connection_closed.notify()
        self._parser.close()
        self._count_unsent(0)
        self._waiting.clear()
        current, self._current = self._current, None
        if current is not None:
            current.abort()

    # Writing. `Responder` describes the public methods.

    def pause_writing(self) -> None:
        self._writable.clear()
        self._count_unsent(self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._writable.set()
        self._count_unsent(0)
        self._resume()

    def _count_unsent(self, nbytes: int) -> None:
        self._port.in_flight += nbytes - self._unsent_bytes
        self._unsent_bytes = nbytes

    def respond(
        self, exchange: Exchange, status: int, parts: Sequence[Buffer], headers: bytes
    ) -> None:
        if exchange is not self._current or self._transport.is_closing():
            return
        length = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        if length >= LARGE_BODY_BYTES and not self._port.has_room(length, 0):
            self.respond(exchange, 503, [error_body(NO_ROOM)], JSON)
            return
        last = self._is_last(exchange)
        head = _head(status, headers, length, last)
        if exchange.sent:
            if exchange.sent is Sent.HEAD:  # Too late for a status. A cut stream looks unfinished.
                self._transport.abort()
                return
            head = head.removeprefix(_VERSION)
        if exchange.method == b"HEAD":
            self._transport.write(head)
        elif length < LARGE_BODY_BYTES:
            self._transport.write(b"".join([head, *parts]))
        elif self._transport.can_write_eof():
            self._transport.writelines([head, *filter(len, parts)])
        else:
            _write_in_pieces(self._transport, [head, *parts])
            self._count_unsent(0 if self._writable.is_set() else length)
        self._answered(last)

    def start_stream(self, exchange: Exchange, status: int, headers: bytes) -> None:
        if self._is_answering(exchange) and exchange.sent is not Sent.HEAD:
            if exchange.supports_chunked:
                headers += b"Transfer-Encoding: chunked\r\n"
            else:
                exchange.keep_alive = False  # In HTTP/1.0 the connection's end ends the answer.
            head = _head(status, headers, None, self._is_last(exchange))
            self._transport.write(head.removeprefix(_VERSION) if exchange.sent else head)
            exchange.sent = Sent.HEAD

    async def stream(self, exchange: Exchange, data: bytes) -> None:
        if self._is_answering(exchange):
            self._write_chunk(exchange, data)
            await self._writable.wait()

    def end_stream(self, exchange: Exchange) -> None:
        exchange.on_abort = None
        if self._is_answering(exchange):
            self._write_chunk(exchange, b"")
            self._answered(self._is_last(exchange))

    def _write_chunk(self, exchange: Exchange, data: bytes) -> None:
        framed = b"%x\r\n%b\r\n" % (len(data), data) if exchange.supports_chunked else data
        self._transport.write(framed)

    def _is_answering(self, exchange: Exchange) -> bool:
        return exchange is self._current and not self._transport.is_closing()

    def _is_last(self, exchange: Exchange) -> bool:
        return not exchange.keep_alive or (self._state is not State.OPEN and not self._waiting)

    def _answered(self, last: bool) -> None:
        self._current = None
        self._stall_timer.moved = PROGRESS_BYTES
        if last:
            self._finish()
        elif self._waiting or self._parser.incoming is not None:
            self._loop.call_soon(self._resume)  # Not now: `_advance` may be the caller.

    # Closing.

    def _finish(self) -> None:
        self._transition(Event.LAST_ANSWER)
        self._waiting.clear()
        if self._state is not State.LINGERING:
            self._close()
            return
        if self._transport.can_write_eof():
            self._transport.write_eof()
        self._loop.call_later(_LINGER_S, self._close)

    def _close(self) -> None:
        self._state = State.CLOSED
        if not self._transport.is_closing():  # A second close breaks asyncio's TLS transport.
            self._transport.close()

    def check_stall(self, now: float) -> None:
        """Close the connection if it has been idle, or its request unfinished, for too long."""
        phase: Phase = "idle" if self._parser.incoming is None else "receiving"
        if self._current or self._waiting or not self._writable.is_set():
            phase = "working"
        if not self._stall_timer.is_too_slow(phase, now, self._port.settings):
            return
        if phase == "idle":
            self.close_if_idle()
        else:
            self._refuse(408, "the request came too slowly (client_timeout_secs)")
            self._resume()

    def close_after_answer(self) -> None:
        self._transition(Event.DRAIN)

    def close_if_idle(self) -> None:
        if self._current is None and self._parser.incoming is None and not self._waiting:
            self._close()
            if not self._transport.can_write_eof():
                skip_close_notify(self._transport)

    def abort(self) -> None:
        self._transport.abort()


def _write_in_pieces(transport: asyncio.Transport, parts: list[Buffer]) -> None:
    """Write in pieces, since TLS passes one write on whole, uncounted and with no pause."""
    for part in parts:
        for start in range(0, len(part), _TLS_PIECE_BYTES):
            transport.write(memoryview(part)[start : start + _TLS_PIECE_BYTES])
