"""The gRPC port: accepting connections, timing them out, and draining them."""

import asyncio
import time

from serve_app.config.settings import Settings
from serve_app.core.tasks import spawn
from serve_app.frontends.grpc.api import GrpcApi
from serve_app.frontends.grpc.connection import GrpcConnection
from serve_app.frontends.grpc.keepalive import KeepalivePolicy
from serve_app.frontends.listener import HangUp, Listener
from serve_app.frontends.port import Port

_READ_BYTES = 256 * 1024
_SHORTEST_CHECK_PERIOD_S = 0.01
_STREAMS_SHARE = 0.75
_EVERY_INTERFACE = ("0.0.0.0", "::", "[::]")
"""To gRPC, and so to Triton, each of these means both IPv4 and IPv6."""


class GrpcServer:
    def __init__(self, settings: Settings, api: GrpcApi) -> None:
        self._settings = settings
        self._api = api
        self._port = Port(settings, settings.grpc_max_bytes_in_flight, _READ_BYTES)
        self._policy = KeepalivePolicy.of(settings)
        self._connections: set[GrpcConnection] = set()
        tls = settings.tls("grpc")
        self._listener = Listener(self._accept, tls.context() if tls else None)
        self._watching: asyncio.Task[None]

    async def start(self) -> None:
        settings = self._settings
        address = "" if settings.grpc_address in _EVERY_INTERFACE else settings.grpc_address
        await self._listener.start(address, settings.grpc_port, settings.client_timeout_secs)
        self._watching = spawn(self._watch_timeouts())

    def _accept(self) -> asyncio.BaseProtocol:
        if len(self._connections) >= self._settings.max_connections:
            return HangUp()
        return GrpcConnection(self._port, self._policy, self._api.find_method, self._connections)

    async def _watch_timeouts(self) -> None:
        settings = self._settings
        timeouts_s = (settings.client_timeout_secs, settings.idle_timeout_secs)
        period_s = max(min(*timeouts_s, self._policy.shortest_s) / 10, _SHORTEST_CHECK_PERIOD_S)
        while True:
            await asyncio.sleep(period_s)
            now = time.monotonic()
            for connection in list(self._connections):
                connection.check_timeouts(now)

    def ask_clients_to_reconnect(self) -> None:
        for connection in list(self._connections):
            connection.drain()

    async def stop(self, grace_s: float, has_sibling: bool) -> None:
        """Accept no more, and give the calls in flight `grace_s` to finish.

        With a sibling on the port, nothing waits for this one, so streams get most of that time.
        """
        deadline = time.monotonic() + grace_s
        if has_sibling:
            await self._listener.hand_over()
            await self._drain(grace_s * _STREAMS_SHARE)
        else:
            self._listener.close()
        self._api.end_streams()
        await self._drain(deadline - time.monotonic())
        self._watching.cancel()
        for connection in list(self._connections):
            connection.abort()

    async def _drain(self, timeout_s: float) -> None:
        def all_closed() -> bool:
            self.ask_clients_to_reconnect()  # One may have finished its TLS handshake just now.
            return not self._connections

        await self._port.connection_closed.wait_until(all_closed, timeout_s)
