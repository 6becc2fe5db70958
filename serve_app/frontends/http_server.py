"""An HTTP port: accepting connections, and draining them."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from serve_app.frontends.http_connection import Exchange, HttpConnection
from serve_app.frontends.http_tls import transport_options
from serve_app.frontends.ports import Endpoint
from serve_app.settings import Settings
from serve_app.tasks import spawn

_READ_BYTES = 64 * 1024
_BACKLOG = 4096
_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_HANDSHAKE_S = 0.01
_IDLE_GRACE_S = 2
"""A client may be sending its next request just as an idle connection is closed under it."""


class HttpServer:
    def __init__(
        self, settings: Settings, endpoint: Endpoint, handle: Callable[[Exchange], None]
    ) -> None:
        self._settings = settings
        self._endpoint = endpoint
        self._handle = handle
        self._connections: set[HttpConnection] = set()
        # Shared, since each read is parsed before the next begins.
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._known_heads: dict[bytes, tuple[int, Exchange]] = {}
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

    def _accept(self) -> HttpConnection:
        limit = self._settings.http_max_input_size
        forwards = bool(self._settings.http_header_forward_pattern)
        return HttpConnection(
            self._handle, limit, self._scratch, self._connections, forwards, self._known_heads
        )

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


def _set_deaf(sock: socket.socket, deaf: bool) -> None:
    """Linux drops the packets whose time to live is below a socket's minimum."""
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255 * deaf)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, 255 * deaf)


def _refuse(exchange: Exchange) -> None:
    exchange.keep_alive = False
    exchange.fail(503, "the server is stopping")
