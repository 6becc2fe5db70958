"""The routes of the statistics, trace and logging extensions."""

from typing import Any

from serve_app.frontends.http.exchange import Exchange, answer_json
from serve_app.protocol import live_settings
from serve_app.protocol.statistics import model_statistics
from serve_app.routing.data_plane import DataPlane


class TelemetryRoutes:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def statistics(self, exchange: Exchange, name: str, version: str) -> None:
        async def find() -> Any:
            return {"model_stats": await model_statistics(self._plane, name, version)}

        answer_json(exchange, find)

    def trace(self, exchange: Exchange, name: str, version: str) -> None:
        answer_json(
            exchange, lambda: live_settings.trace_settings(self._plane, name, _changes(exchange))
        )

    def logging(self, exchange: Exchange, name: str, version: str) -> None:
        answer_json(exchange, lambda: live_settings.log_settings(self._plane, _changes(exchange)))


def _changes(exchange: Exchange) -> dict[str, Any]:
    return live_settings.from_json(exchange.body) if exchange.method == b"POST" else {}
