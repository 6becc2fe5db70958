"""An HTTP port: accepting connections, and draining them."""

import asyncio
import contextlib
import socket
import sys
import time
from typing import Any

from serve_app.config.settings import Settings
from serve_app.core.tasks import spawn
from serve_app.frontends.http.connection import Handle, HttpConnection
from serve_app.frontends.http.exchange import Exchange
from serve_app.frontends.http.port import Port
from serve_app.frontends.http.timeouts import time_out_readers
from serve_app.frontends.http.tls import transport_options
from serve_app.frontends.ports import Endpoint

_CONNECTIONS_TO_TELL = 1024
"""So many beyond the limit are told of it. More are closed at once."""
_BACKLOG = 4096
_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_HANDSHAKE_S = 0.01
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
        if self._endpoint.protocol == "HTTP":
            self._tls = transport_options(self._settings.tls("http"))
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept,
            self._endpoint.address.strip("[]"),
            self._endpoint.port,
            reuse_port=True,
            backlog=_BACKLOG,
            **self._tls,
        )
        for each in self._listener.sockets:
            time_out_readers(each, self._settings)
        self._watching = spawn(self._watch_stalls())

    def _accept(self) -> asyncio.BaseProtocol:
        if len(self._connections) >= self._settings.max_connections + _CONNECTIONS_TO_TELL:
            return _HangUp()
        return HttpConnection(self._port, self._admit, self._connections)

    def _admit(self) -> Handle:
        has_room = len(self._connections) < self._settings.max_connections
        return self._handle if has_room else self._handle_briefly

    def _handle_briefly(self, exchange: Exchange) -> None:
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

    async def stop(self, grace_s: float, relieved: bool) -> None:
        """Give the requests in flight `grace_s` to finish.

        If it is `relieved`, a sibling on the same port gets the new ones. If not, they get 503.
        """
        connections, began = self._connections, time.monotonic()
        if relieved:
            await self._stop_listening()
        else:
            await asyncio.sleep(0)  # For those just accepted to join the set.
            self._handle, self._connections = _refuse, set()
        # A connection joins the set only after its TLS handshake.
        earliest = began + _IDLE_GRACE_S * bool(relieved and self._tls)
        while (connections or time.monotonic() < earliest) and time.monotonic() < began + grace_s:
            for connection in list(connections):
                connection.close_after_answer()
                if not relieved or time.monotonic() > began + _IDLE_GRACE_S:
                    connection.close_if_idle()
            await asyncio.sleep(0.02)
        self._listener.close()
        self._watching.cancel()
        for connection in connections | self._connections:
            connection.abort()

    async def _stop_listening(self) -> None:
        """Closing a socket resets the connections that wait in its queue.

        So it first goes deaf, and takes those. A client that it did not hear tries again by itself.
        """
        sockets = [socket.fromfd(s.fileno(), s.family, s.type) for s in self._listener.sockets]
        self._listener.close()
        for each in sockets:
            each.setblocking(False)
            _set_deaf(each, True)
        await asyncio.sleep(_HANDSHAKE_S)
        waiting = []
        for each in sockets:
            with each, contextlib.suppress(OSError):
                while True:
                    waiting.append(each.accept()[0])
        for client in waiting:
            _set_deaf(client, False)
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


def _set_deaf(sock: socket.socket, deaf: bool) -> None:
    """Linux drops the packets whose time to live is below a socket's minimum."""
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255 * deaf)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, 255 * deaf)


def _refuse(exchange: Exchange) -> None:
    exchange.keep_alive = False
    exchange.fail(503, "the server is stopping")
