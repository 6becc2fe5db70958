"""The HTTP routes of the repository, shared-memory, statistics, trace and logging extensions."""

import asyncio
from typing import Annotated, Any

import msgspec

from serve_app.frontends.http.exchange import Exchange, answer_json
from serve_app.protocol import json_text, live_settings, repository
from serve_app.protocol.statistics import model_statistics
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.management import ModelControl
from serve_app.storage.shared_memory.registry import RegionRegistry, refuse_cuda

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Registration(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


_decode_registration = json_text.Decoder(_Registration).decode
_decode_object = json_text.Decoder(dict[str, Any]).decode


class SharedMemoryRoutes:
    """The shared-memory routes. Without a region's name, one means all regions."""

    def __init__(self, registry: RegionRegistry) -> None:
        self._registry = registry

    def status(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json(self._registry.status(name))

    def register(self, exchange: Exchange, name: str, version: str) -> None:
        given, register = _decode_registration(exchange.body), self._registry.register
        answer_json(exchange, lambda: register(name, given.key, given.offset, given.byte_size))

    def unregister(self, exchange: Exchange, name: str, version: str) -> None:
        answer_json(exchange, lambda: self._registry.unregister(name))

    def cuda_status(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200, [b"[]"])

    def cuda_register(self, exchange: Exchange, name: str, version: str) -> None:
        refuse_cuda()

    def cuda_unregister(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200)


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


class TelemetryRoutes:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def statistics(self, exchange: Exchange, name: str, version: str) -> None:
        async def find() -> Any:
            return {"model_stats": await model_statistics(self._plane, name, version)}

        answer_json(exchange, find)

    def trace(self, exchange: Exchange, name: str, version: str) -> None:
        plane = self._plane
        answer_json(exchange, lambda: live_settings.trace_settings(plane, name, _changes(exchange)))

    def logging(self, exchange: Exchange, name: str, version: str) -> None:
        answer_json(exchange, lambda: live_settings.log_settings(self._plane, _changes(exchange)))


def _changes(exchange: Exchange) -> dict[str, Any]:
    return _decode_object(exchange.body) if exchange.method == b"POST" and exchange.body else {}
