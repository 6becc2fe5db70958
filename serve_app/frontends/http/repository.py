"""The routes of the repository extension, and AMD Inference Server's for the same job."""

import asyncio

from serve_app.frontends.http.errors import in_background
from serve_app.frontends.http.exchange import Exchange
from serve_app.protocol import amd, json_text, repository
from serve_app.routing.data_plane import DataPlane


class RepositoryRoutes:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self._control = plane.control

    def index(self, exchange: Exchange, name: str, version: str) -> None:
        async def answer() -> None:
            rows = await self._control.index(repository.ready_only(exchange.body))
            exchange.respond(200, [json_text.encode(list(map(repository.index_entry, rows)))])

        in_background(exchange, answer())

    def load(self, exchange: Exchange, name: str, version: str) -> None:
        async def answer() -> None:
            repository.refuse_version(version)
            if exchange.headers.get(b"user-agent") == amd.HTTP_AGENT:
                await asyncio.to_thread(amd.check_http_load, name, exchange.body)
            override = await asyncio.to_thread(repository.http_override, exchange.body)
            await self._control.load(name, override)
            exchange.respond(200)

        in_background(exchange, answer())

    def unload(self, exchange: Exchange, name: str, version: str) -> None:
        async def answer() -> None:
            repository.refuse_version(version)
            dependents = repository.with_dependents(repository.http_parameters(exchange.body))
            await self._control.unload(name, dependents)
            exchange.respond(200)

        in_background(exchange, answer())

    def loaded(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200, [json_text.encode({"models": amd.model_list(self._plane)})])

    def worker(self, exchange: Exchange, name: str, version: str) -> None:
        amd.refuse_worker()
