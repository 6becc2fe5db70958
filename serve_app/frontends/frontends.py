"""One process's ports: opening them, and leaving them without losing a request."""

import asyncio
from typing import IO

from serve_app.data_plane import DataPlane
from serve_app.frontends import ports
from serve_app.frontends.grpc_server import GrpcServer
from serve_app.frontends.http_api import HttpApi
from serve_app.frontends.http_server import HttpServer
from serve_app.runtime_folder import runtime_folder
from serve_app.shared_memory.registry import Registry


class Frontends:
    def __init__(self, plane: DataPlane) -> None:
        self._registry = Registry()
        self.http_api = HttpApi(plane, self._registry)
        self._plane = plane
        self._http = HttpServer(plane.settings, self.http_api)
        self._grpc = GrpcServer(plane, self._registry)
        self._serving: list[HttpServer | GrpcServer] = []
        self._claims: list[IO[bytes]] = []

    async def start(self, owner: str) -> None:
        """Processes of the same `owner` share the ports, and clients' shared memory.

        Raises LoadError if a port is taken, or a file for TLS is wrong.
        """
        settings, folder = self._plane.settings, runtime_folder()
        ports.check_tls(settings)
        endpoints = ports.endpoints(settings)
        self._claims = [ports.claim(each, owner, folder) for each in endpoints]
        if settings.allow_client_shm:
            self._registry.open(f"{owner} {[each.port for each in endpoints]}", folder)
        for server, wanted in (
            (self._http, settings.opens_http_port),
            (self._grpc, settings.allow_grpc),
        ):
            if wanted:
                await server.start()
                self._serving.append(server)

    def rebalance(self) -> None:
        """A client that stays connected would never reach a new sibling."""
        self._http.ask_clients_to_reconnect()

    async def stop(self, grace_s: float | None = None) -> None:
        settings = self._plane.settings
        servers, self._serving = self._serving, []
        claims, self._claims = self._claims, []
        relieved = [ports.release(claim) for claim in claims]
        if not (relieved and all(relieved)):
            self._plane.leaving = True
            self.rebalance()
            await asyncio.sleep(settings.ingress_drain_secs * bool(servers))
            self._plane.stopping = True
        grace_s = settings.exit_timeout_secs if grace_s is None else grace_s
        await asyncio.gather(*(each.stop(grace_s, not self._plane.stopping) for each in servers))
        self._registry.close()
