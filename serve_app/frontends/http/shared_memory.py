"""The routes of the shared-memory extension. Without a region's name, they mean all."""

from typing import Annotated

import msgspec

from serve_app.frontends.http.exchange import Exchange, answer_json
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
