"""An HTTP port: accepting connections, and draining them."""

import asyncio
import time
from functools import partial

from serve_app.config.settings import Settings
from serve_app.core.tasks import spawn
from serve_app.frontends.http.connection import Handle, HttpConnection
from serve_app.frontends.http.exchange import Exchange
from serve_app.frontends.http.port import HttpPort
from serve_app.frontends.listener import HangUp, Listener
from serve_app.frontends.ports import Endpoint

_MAX_EXCESS_CONNECTIONS = 1024
"""So many connections beyond `max_connections` get a 503. More are closed at once."""
_IDLE_GRACE_S = 2
"""A client may be sending its next request just as an idle connection is closed under it."""


class HttpServer:
    def __init__(self, settings: Settings, endpoint: Endpoint, handle: Handle) -> None:
        self._settings = settings
        self._endpoint = endpoint
        self._handle = handle
        self._connections: set[HttpConnection] = set()
        self._port = HttpPort(settings)
        self._watching: asyncio.Task[None]
        tls = settings.tls("http") if endpoint.protocol == "HTTP" else None
        self._listener = Listener(self._accept, tls.context() if tls else None)

    async def start(self) -> None:
        endpoint, timeout_s = self._endpoint, self._settings.client_timeout_secs
        await self._listener.start(endpoint.address, endpoint.port, timeout_s)
        self._watching = spawn(self._watch_stalls())

    def _accept(self) -> asyncio.BaseProtocol:
        if len(self._connections) >= self._settings.max_connections + _MAX_EXCESS_CONNECTIONS:
            return HangUp()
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
            await self._listener.hand_over()
            self.ask_clients_to_reconnect()
            # A connection joins the set only after its TLS handshake, so then all that time passes.
            idle_grace_s = min(grace_s, _IDLE_GRACE_S)
            has_tls = self._listener.has_tls
            await closed.wait_until(lambda: not (self._connections or has_tls), idle_grace_s)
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


def _handle_and_close(handle: Handle, exchange: Exchange) -> None:
    exchange.keep_alive = False
    handle(exchange)


def _refuse(exchange: Exchange) -> None:
    exchange.keep_alive = False
    exchange.fail(503, "the server is stopping")
