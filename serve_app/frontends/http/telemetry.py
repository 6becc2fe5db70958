"""The routes of the statistics, trace and logging extensions."""

from collections.abc import Awaitable, Callable
from typing import Any

from serve_app.frontends.http.errors import in_background
from serve_app.frontends.http.exchange import Exchange
from serve_app.protocol import json_text, live_settings
from serve_app.protocol.statistics import model_statistics
from serve_app.routing.data_plane import DataPlane


class TelemetryRoutes:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def statistics(self, exchange: Exchange, name: str, version: str) -> None:
        async def find() -> Any:
            return {"model_stats": await model_statistics(self._plane, name, version)}

        _answer(exchange, find)

    def trace(self, exchange: Exchange, name: str, version: str) -> None:
        _answer(exchange, lambda: live_settings.trace_settings(self._plane, name, _given(exchange)))

    def logging(self, exchange: Exchange, name: str, version: str) -> None:
        _answer(exchange, lambda: live_settings.log_settings(self._plane, _given(exchange)))


def _given(exchange: Exchange) -> dict[str, Any]:
    return live_settings.from_json(exchange.body) if exchange.method == b"POST" else {}


def _answer(exchange: Exchange, find: Callable[[], Awaitable[Any]]) -> None:
    async def answer() -> None:
        exchange.respond(200, [json_text.encode(await find())])

    in_background(exchange, answer())
