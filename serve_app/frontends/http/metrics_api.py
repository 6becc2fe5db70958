"""The routes of the metrics port. They only read."""

from serve_app.frontends.http.api import HttpApi
from serve_app.frontends.http.exchange import Exchange, in_background
from serve_app.frontends.http.status import StatusRoutes
from serve_app.protocol import metrics
from serve_app.routing.data_plane import DataPlane

_PROMETHEUS = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"


class MetricsApi:
    def __init__(self, plane: DataPlane, http: HttpApi) -> None:
        self._plane = plane
        self._routes = {
            b"/metrics": self._metrics,
            b"/metrics/": self._metrics,
            b"/-/healthz": http.handle,  # For a probe that cannot pass the HTTP port's TLS.
            **StatusRoutes(plane, http.access).routes,
        }

    def handle(self, exchange: Exchange) -> None:
        handler = self._routes.get(exchange.target.partition(b"?")[0])
        if handler is None:
            exchange.fail(404, "this port has /metrics, and a status page at /")
        elif exchange.method != b"GET":
            exchange.fail(405, "this route takes GET", b"Allow: GET\r\n")
        else:
            handler(exchange)

    def _metrics(self, exchange: Exchange) -> None:
        async def answer() -> None:
            snapshot = await self._plane.monitoring.snapshot(machines=True)
            exchange.respond(200, [metrics.render(self._plane, snapshot)], _PROMETHEUS)

        in_background(exchange, answer())
