"""HTTP/1.1 on httptools: one connection, from bytes to exchanges and back.

An ASGI server spends more on a small request than the rest of Manta does, and copies a large
body several times. Here a large body is read straight into the buffer that its tensors will view.
"""

import asyncio
import functools
import socket
from collections import deque
from collections.abc import Callable, Sequence
from http import HTTPStatus
from itertools import islice
from typing import cast

import httptools
import numpy as np
from msgspec.structs import replace

from serve_app.core.tensors import Buffer
from serve_app.frontends.http.exchange import JSON, Exchange, error_body
from serve_app.frontends.http.port import Port
from serve_app.frontends.http.timeouts import ENOUGH_BYTES, Phase, StallTimer
from serve_app.frontends.http.tls import skip_farewell, write_in_pieces

MAX_HEAD_BYTES = 64 * 1024
_LARGE_BODY_BYTES = 64 * 1024
_NO_ROOM = "too many bytes are on their way to and from clients (http_max_bytes_in_flight)"
_LINGER_S = 10
_PROBE_S = 0.05
_VERSION = b"HTTP/1.1 "
_STATUS_LINES = {s.value: b"%b%d %b\r\n" % (_VERSION, s, s.phrase.encode()) for s in HTTPStatus}

Handle = Callable[[Exchange], None]


@functools.lru_cache(maxsize=1024)
def _head(status: int, headers: bytes, length: int | None, last: bool) -> bytes:
    if length is not None:
        headers += b"Content-Length: %d\r\n" % length
    connection = b"close" if last else b"keep-alive"
    return b"%b%bConnection: %b\r\n\r\n" % (_STATUS_LINES[status], headers, connection)


class _RefusedError(Exception):
    """A request after which the connection cannot go on. Its args are a status and a message."""


class HttpConnection(asyncio.BufferedProtocol):
    """Answers requests one at a time, in the order in which they came."""

    def __init__(
        self, port: Port, admit: Callable[[], Handle], connections: set["HttpConnection"]
    ) -> None:
        """`admit` is called once any TLS handshake is over, and gives what takes the requests."""
        self._port = port
        self._admit = admit
        self._connections = connections
        self._stall_timer = StallTimer()
        self._holds_in = self._holds_out = 0  # Its shares of the port's bytes in flight.
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._transport: asyncio.Transport

        self._incoming: Exchange | None = None
        self._unfilled: memoryview | None = None  # The rest of a large body's buffer.
        self._unframed = 0  # Bytes read since the last that belonged to a body.
        self._owes_continue = False
        self._waiting: deque[tuple[Exchange, Handle]] = deque()
        self._current: Exchange | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._advancing = self._reading_paused = self._streaming = False
        self._closing = self._discarding = self._client_done = self._probed = False

    # From the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handle = self._admit()
        self._connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._port.scratch if self._unfilled is None else self._unfilled

    def buffer_updated(self, nbytes: int) -> None:
        if self._unfilled is not None:
            self._unfilled = self._unfilled[nbytes:]
            self._stall_timer.moved += nbytes
            if not self._hold(nbytes):
                self._refuse(503, _NO_ROOM)
            elif not self._unfilled:
                # The parser has not seen these bytes, and would go on waiting for them.
                self._parser = httptools.HttpRequestParser(self)
                self.on_message_complete()
        elif self._discarding:
            pass
        elif self._incoming is None and not self._waiting:
            self._begin(self._port.scratch[:nbytes].tobytes())
        else:
            self._parse(self._port.scratch[:nbytes])
        self._advance()

    def _begin(self, data: bytes) -> None:
        """Most requests come whole, under the very head of an earlier one, and need no parser."""
        head, _, body = data.partition(b"\r\n\r\n")
        known = self._port.known_heads.get(head)
        if known is not None and known[0] == len(body):
            self._waiting.append((replace(known[1], connection=self, body=body), self._handle))
            return
        self._parse(data)
        if body and self._waiting and (exchange := self._waiting[0][0]).body == body:
            self._port.remember(head, exchange)

    def _parse(self, data: Buffer) -> None:
        while data:
            data = self._feed(data)

    def _feed(self, data: Buffer) -> Buffer:
        """Gives what is yet to be parsed."""
        self._unframed += len(data)
        self._stall_timer.moved += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            refused = isinstance(cause, _RefusedError)
            self._refuse(*cause.args if cause and refused else (400, f"malformed HTTP: {error}"))
        else:
            if self._unframed > MAX_HEAD_BYTES:
                self._refuse(431, f"the request's headers exceed {MAX_HEAD_BYTES} bytes")
        return b""

    def _decline_upgrade(self, rest: Buffer) -> bytes:
        """Java's client offers HTTP/2 by default. The parser stops there, before the body."""
        exchange, self._incoming = self._incoming, None
        if exchange is None or exchange.headers.pop(b"upgrade", None) is None:
            self._refuse(405, "this server is not a proxy")
            return b""
        lines = [b"%b %b HTTP/1.1" % (exchange.method, exchange.target)]
        lines += map(b": ".join, exchange.all_headers())
        self._parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", rest])

    def _refuse(self, status: int, message: str) -> None:
        self._drop_incoming()
        self._discarding = True
        self._waiting.append((Exchange(self), lambda exchange: exchange.fail(status, message)))

    def _hold(self, nbytes: int) -> bool:
        """Count more of a body as in flight. Gives whether there is room for it."""
        self._holds_in += nbytes
        self._port.in_flight += nbytes
        return self._holds_in < _LARGE_BODY_BYTES or self._port.has_room(0, self._holds_in)

    def _drop_incoming(self) -> None:
        self._incoming = self._unfilled = None
        self._port.in_flight -= self._holds_in
        self._holds_in = 0

    def eof_received(self) -> bool:
        self._client_done = True
        self._drop_incoming()
        if not self._transport.can_write_eof():  # TLS has no half-close: the client has left.
            return False
        if self._streaming:  # Nothing harmless can be sent to ask, so take it that the client left.
            self._transport.abort()
        elif self._current is not None:
            self._probe()
        return self._current is not None or bool(self._waiting)

    def _probe(self) -> None:
        """Tell a client that only finished sending from one that left: the latter resets.

        What is sent to find out is the start of every answer.
        """
        if self._transport.is_closing():
            return
        if self._current is not None and not (self._probed or self._streaming):
            self._probed = True
            self._transport.write(_VERSION)
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            self._loop.call_later(_PROBE_S, self._probe)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        current, self._current = self._current, None
        self._drop_incoming()
        self._hold_unsent(0)
        self._waiting.clear()
        del self._parser  # It refers back to this object.
        if current is not None and current.on_abort is not None:
            abort, current.on_abort = current.on_abort, None
            abort()

    def pause_writing(self) -> None:
        self._writable.clear()
        self._hold_unsent(self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._writable.set()
        self._hold_unsent(0)
        self._advance()

    def _hold_unsent(self, nbytes: int) -> None:
        self._port.in_flight += nbytes - self._holds_out
        self._holds_out = nbytes

    # From the parser.

    def on_message_begin(self) -> None:
        self._incoming = Exchange(self)

    def on_url(self, part: bytes) -> None:
        assert self._incoming is not None
        self._incoming.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._incoming is not None
        if not self._incoming.method:  # Otherwise it is a trailer.
            self._incoming.headers[name.lower()] = value.rstrip()
            if self._port.keeps_spellings:
                self._incoming.spellings = self._incoming.spellings or {}
                self._incoming.spellings[name.lower()] = name

    def on_headers_complete(self) -> None:
        exchange = self._incoming
        assert exchange is not None
        exchange.method = self._parser.get_method()
        exchange.keep_alive = self._parser.should_keep_alive()
        exchange.knows_chunks = self._parser.get_http_version() == "1.1"
        length = int(exchange.headers.get(b"content-length", 0))
        self._check_size(length)
        self._owes_continue = b"expect" in exchange.headers
        if length >= _LARGE_BODY_BYTES and not self._parser.should_upgrade():
            if not self._port.has_room(length, 0):
                raise _RefusedError(503, _NO_ROOM)
            # Unlike bytearray, this touches no page before its data arrives.
            exchange.body = self._unfilled = np.empty(length, np.uint8).data

    def on_body(self, part: bytes) -> None:
        exchange = self._incoming
        assert exchange is not None
        self._unframed = 0
        if not self._hold(len(part)):
            raise _RefusedError(503, _NO_ROOM)
        if self._unfilled is not None:
            self._unfilled[: len(part)] = part
            self._unfilled = self._unfilled[len(part) :]
        elif not exchange.body:
            self._check_size(len(part))
            exchange.body = bytearray(part)
        else:
            self._check_size(len(exchange.body) + len(part))
            cast(bytearray, exchange.body).extend(part)

    def on_message_complete(self) -> None:
        assert self._incoming is not None
        if not self._parser.should_upgrade():
            self._waiting.append((self._incoming, self._handle))
            self._drop_incoming()
        self._unframed = 0
        self._owes_continue = False

    def _check_size(self, size: int) -> None:
        if size > (most := self._port.settings.http_max_input_size):
            limit = f"{most} bytes (http_max_input_size)"
            raise _RefusedError(400, f"the body exceeds the limit of {limit}")

    # To the application, and back.

    def _advance(self) -> None:
        """Start the next exchange if the last is over and the client keeps up with the answers."""
        if self._advancing or self._transport.is_closing():
            return
        self._advancing = True
        while self._waiting and self._current is None and self._writable.is_set():
            self._current, handle = self._waiting.popleft()
            handle(self._current)
        self._advancing = False
        if (self._waiting or self._reading_paused) and not self._client_done:
            self._read_ahead()
        if self._owes_continue and self._current is None and not self._waiting:
            self._owes_continue = False
            if not self._discarding:
                self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def _read_ahead(self) -> None:
        """By a little, since a client's leaving shows only when all that it sent has been read."""
        held = sum(len(exchange.body) + 1024 for exchange, _ in islice(self._waiting, 64))
        if self._reading_paused != (held >= _LARGE_BODY_BYTES):
            self._reading_paused = pause = not self._reading_paused
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

    def respond(
        self, exchange: Exchange, status: int, parts: Sequence[Buffer], headers: bytes
    ) -> None:
        if exchange is not self._current or self._transport.is_closing():
            return
        if self._streaming:  # Too late for a status. A cut stream at least does not look whole.
            self._transport.abort()
            return
        length = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        if length >= _LARGE_BODY_BYTES and not self._port.has_room(length, 0):
            self.respond(exchange, 503, [error_body(_NO_ROOM)], JSON)
            return
        last = self._is_last(exchange)
        head = _head(status, headers, length, last)
        if self._probed:
            head, self._probed = head.removeprefix(_VERSION), False
        if exchange.method == b"HEAD":
            self._transport.write(head)
        elif length < _LARGE_BODY_BYTES:
            self._transport.write(b"".join([head, *parts]))
        elif self._transport.can_write_eof():
            self._transport.writelines([head, *filter(len, parts)])
        else:
            write_in_pieces(self._transport, [head, *parts])
            self._hold_unsent(0 if self._writable.is_set() else length)
        self._answered(last)

    def start_stream(self, exchange: Exchange, status: int, headers: bytes) -> None:
        """Begin an answer of unknown length, unless it has begun."""
        if self._is_answering(exchange) and not self._streaming:
            # HTTP/1.0 has no chunks: there the end of the connection ends the answer.
            exchange.keep_alive &= exchange.knows_chunks
            framing = b"Transfer-Encoding: chunked\r\n" * exchange.knows_chunks
            head = _head(status, headers + framing, None, self._is_last(exchange))
            self._transport.write(head.removeprefix(_VERSION) if self._probed else head)
            self._streaming, self._probed = True, False

    async def stream(self, exchange: Exchange, data: bytes) -> None:
        """Returns when the client is not far behind."""
        if self._is_answering(exchange):
            self._transport.write(
                b"%x\r\n%b\r\n" % (len(data), data) if exchange.knows_chunks else data
            )
            await self._writable.wait()

    def end_stream(self, exchange: Exchange) -> None:
        exchange.on_abort = None
        if self._is_answering(exchange):
            self._transport.write(b"0\r\n\r\n" * exchange.knows_chunks)
            self._streaming = False
            self._answered(self._is_last(exchange))

    def _is_answering(self, exchange: Exchange) -> bool:
        return exchange is self._current and not self._transport.is_closing()

    def _is_last(self, exchange: Exchange) -> bool:
        ending = self._closing or self._client_done
        return not exchange.keep_alive or (ending and not self._waiting)

    def _answered(self, last: bool) -> None:
        self._current, self._stall_timer.moved = None, ENOUGH_BYTES
        if last:
            self._finish()
        elif self._waiting or self._owes_continue:
            self._advance()

    def _finish(self) -> None:
        self._waiting.clear()
        if self._discarding and not self._client_done:
            # Closing on a client that is still sending would reset it before it reads the answer.
            if self._transport.can_write_eof():
                self._transport.write_eof()
            self._loop.call_later(_LINGER_S, self._close)
        else:
            self._close()

    def _close(self) -> None:
        if not self._transport.is_closing():  # A second close breaks asyncio's TLS transport.
            self._transport.close()

    # From the server.

    def check_stall(self, now: float) -> None:
        phase: Phase = "idle" if self._incoming is None else "receiving"
        if self._current or self._waiting or not self._writable.is_set():
            phase = "working"
        if not self._stall_timer.is_too_slow(phase, now, self._port.settings):
            return
        if phase == "idle":
            self.close_if_idle()
        else:
            self._refuse(408, "the request came too slowly (client_timeout_secs)")
            self._advance()

    def close_after_answer(self) -> None:
        self._closing = True

    def close_if_idle(self) -> None:
        if self._current is None and self._incoming is None and not self._waiting:
            self._close()
            if not self._transport.can_write_eof():
                skip_farewell(self._transport)

    def abort(self) -> None:
        self._transport.abort()
