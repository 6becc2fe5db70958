"""An HTTP port: accepting connections, and draining them."""

import asyncio
import contextlib
import socket
import sys
import time
from functools import partial
from typing import Any

from serve_app.config.settings import Settings
from serve_app.core.tasks import spawn
from serve_app.frontends.http.connection import Handle, HttpConnection
from serve_app.frontends.http.exchange import Exchange
from serve_app.frontends.http.port import Port
from serve_app.frontends.ports import Endpoint

_MAX_EXCESS_CONNECTIONS = 1024
"""So many connections beyond `max_connections` get a 503. More are closed at once."""
_BACKLOG = 4096
_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_HANDSHAKE_S = 0.01
_TLS_CLOSING_S = 600
"""How long a TLS connection may take to close, and so a slow client to read its last answer."""
_IDLE_GRACE_S = 2
"""A client may be sending its next request just as an idle connection is closed under it."""


class HttpServer:
    def __init__(self, settings: Settings, endpoint: Endpoint, handle: Handle) -> None:
        self._settings = settings
        self._endpoint = endpoint
        self._handle = handle
        self._connections: set[HttpConnection] = set()
        self._port = Port(settings)
        self._watching: asyncio.Task[None]
        self._listener: asyncio.Server
        self._tls: dict[str, Any] = {}

    async def start(self) -> None:
        if self._endpoint.protocol == "HTTP" and (tls := self._settings.tls("http")):
            self._tls = {"ssl": tls.context(), "ssl_shutdown_timeout": _TLS_CLOSING_S}
        host, port = self._endpoint.address.strip("[]"), self._endpoint.port
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept, host, port, reuse_port=True, backlog=_BACKLOG, **self._tls
        )
        for each in self._listener.sockets:
            _time_out_readers(each, self._settings)
        self._watching = spawn(self._watch_stalls())

    def _accept(self) -> asyncio.BaseProtocol:
        if len(self._connections) >= self._settings.max_connections + _MAX_EXCESS_CONNECTIONS:
            return _HangUp()
        return HttpConnection(self._port, self._admit, self._connections)

    def _admit(self) -> Handle:
        has_room = len(self._connections) < self._settings.max_connections
        return self._handle if has_room else self._handle_excess

    def _handle_excess(self, exchange: Exchange) -> None:
        """Beyond the limit of connections, a health check is still answered."""
        exchange.keep_alive = False
        if exchange.method == b"GET":
            self._handle(exchange)
        else:
            exchange.fail(503, "the server has too many connections (max_connections)")

    async def _watch_stalls(self) -> None:
        settings = self._settings
        while True:
            await asyncio.sleep(min(settings.client_timeout_secs, settings.idle_timeout_secs) / 10)
            now = time.monotonic()
            for connection in list(self._connections):
                connection.check_stall(now)

    def ask_clients_to_reconnect(self) -> None:
        for connection in self._connections:
            connection.close_after_answer()

    async def stop(self, grace_s: float, has_sibling: bool) -> None:
        """Give the requests in flight `grace_s` to finish.

        A sibling on the same port gets the new connections. Without one, they get a 503.
        """
        deadline, closed = time.monotonic() + grace_s, self._port.connection_closed
        if has_sibling:
            self._handle = partial(_handle_and_close, self._handle)
            await self._stop_listening()
            self.ask_clients_to_reconnect()
            # A connection joins the set only after its TLS handshake, so then all that time passes.
            idle_grace_s = min(grace_s, _IDLE_GRACE_S)
            await closed.wait_until(lambda: not (self._connections or self._tls), idle_grace_s)
        else:
            await asyncio.sleep(0)  # For those just accepted to join the set.
            self._handle = _refuse
        draining = set(self._connections)
        for connection in draining:
            connection.close_after_answer()
            connection.close_if_idle()
        left_s = deadline - time.monotonic()
        await closed.wait_until(lambda: draining.isdisjoint(self._connections), left_s)
        self._listener.close()
        self._watching.cancel()
        for connection in list(self._connections):
            connection.abort()

    async def _stop_listening(self) -> None:
        """Close the port without resetting the connections that wait in its accept queue.

        It first drops new packets, and accepts those. A client that was dropped retries by itself.
        """
        sockets = [socket.fromfd(s.fileno(), s.family, s.type) for s in self._listener.sockets]
        self._listener.close()
        for each in sockets:
            each.setblocking(False)
            _drop_packets(each, True)
        await asyncio.sleep(_HANDSHAKE_S)
        waiting = []
        for each in sockets:
            with each, contextlib.suppress(OSError):
                while True:
                    waiting.append(each.accept()[0])
        for client in waiting:
            _drop_packets(client, False)
            if self._tls:  # A client that is slow to shake hands must not hold up the others.
                spawn(self._adopt(client))
            else:
                await self._adopt(client)

    async def _adopt(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._accept, client, **self._tls)


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _time_out_readers(listener: Any, settings: Settings) -> None:
    """Have the kernel, which alone sees it, drop this listener's clients that stop reading."""
    if sys.platform == "linux":
        milliseconds = min(2**31 - 1, max(1, round(1000 * settings.client_timeout_secs)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _drop_packets(sock: socket.socket, drop: bool) -> None:
    """Linux drops the packets whose time to live is below a socket's minimum."""
    least_ttl = 255 if drop else 0
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, least_ttl)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, least_ttl)


def _handle_and_close(handle: Handle, exchange: Exchange) -> None:
    exchange.keep_alive = False
    handle(exchange)


def _refuse(exchange: Exchange) -> None:
    exchange.keep_alive = False
    exchange.fail(503, "the server is stopping")
