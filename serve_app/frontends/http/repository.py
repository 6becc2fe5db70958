"""The routes of the repository extension."""

import asyncio

from serve_app.frontends.http.exchange import Exchange, answer_json
from serve_app.protocol import repository
from serve_app.routing.management import ModelControl


class RepositoryRoutes:
    def __init__(self, control: ModelControl) -> None:
        self._control = control

    def index(self, exchange: Exchange, name: str, version: str) -> None:
        async def index() -> list[dict[str, str]]:
            entries = await self._control.index(repository.ready_only(exchange.body))
            return list(map(repository.index_entry, entries))

        answer_json(exchange, index)

    def load(self, exchange: Exchange, name: str, version: str) -> None:
        async def load() -> None:
            override = await asyncio.to_thread(repository.http_override, exchange.body)
            await self._control.load(name, override)

        repository.refuse_version(version)
        answer_json(exchange, load)

    def unload(self, exchange: Exchange, name: str, version: str) -> None:
        repository.refuse_version(version)
        dependents = repository.with_dependents(repository.http_parameters(exchange.body))
        answer_json(exchange, lambda: self._control.unload(name, dependents))
