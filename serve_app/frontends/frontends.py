"""One process's ports: opening them, and leaving them without losing a request."""

import asyncio
from typing import IO

from serve_app.data_plane import DataPlane
from serve_app.frontends import ports
from serve_app.frontends.grpc_server import GrpcServer
from serve_app.frontends.http_api import HttpApi
from serve_app.frontends.http_server import HttpServer
from serve_app.runtime_folder import runtime_folder


class Frontends:
    def __init__(self, plane: DataPlane) -> None:
        self.http_api = HttpApi(plane)
        self._plane = plane
        self._http = HttpServer(plane.settings, self.http_api)
        self._grpc = GrpcServer(plane)
        self._serving: list[HttpServer | GrpcServer] = []
        self._claims: list[IO[bytes]] = []

    async def start(self, owner: str) -> None:
        """Processes of the same `owner` share the ports. Raises LoadError if one is taken."""
        settings, folder = self._plane.settings, runtime_folder()
        self._claims = [ports.claim(each, owner, folder) for each in ports.endpoints(settings)]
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
