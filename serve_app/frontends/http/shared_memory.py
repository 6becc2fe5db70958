"""The routes of the shared-memory extension. Without a region's name, they mean all."""

from typing import Annotated

import msgspec

from serve_app.frontends.http.errors import in_background
from serve_app.frontends.http.exchange import Exchange
from serve_app.protocol import json_text
from serve_app.storage.shared_memory.registry import RegionRegistry, refuse_cuda

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Registration(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


_decode_registration = json_text.Decoder(_Registration).decode


class SharedMemoryRoutes:
    def __init__(self, registry: RegionRegistry) -> None:
        self._registry = registry

    def status(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200, [json_text.encode(self._registry.status(name))])

    def register(self, exchange: Exchange, name: str, version: str) -> None:
        async def answer() -> None:
            given = _decode_registration(exchange.body)
            await self._registry.register(name, given.key, given.offset, given.byte_size)
            exchange.respond(200)

        in_background(exchange, answer())

    def unregister(self, exchange: Exchange, name: str, version: str) -> None:
        async def answer() -> None:
            await self._registry.unregister(name)
            exchange.respond(200)

        in_background(exchange, answer())

    def cuda_status(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200, [b"[]"])

    def cuda_register(self, exchange: Exchange, name: str, version: str) -> None:
        refuse_cuda()

    def cuda_unregister(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200)
