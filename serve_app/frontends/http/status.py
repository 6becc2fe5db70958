"""The status page's routes."""

import json
from collections.abc import Callable
from functools import partial
from importlib import resources

from serve_app.config.access_rules import Category
from serve_app.frontends.access import AccessControl
from serve_app.frontends.http.exchange import JSON, Exchange, in_background
from serve_app.frontends.status.curl import curl_target
from serve_app.frontends.status.report import Reporter
from serve_app.routing.data_plane import DataPlane

_SHOWN = (Category.METADATA, Category.STATISTICS, Category.MODEL_CONFIG, Category.MODEL_REPOSITORY)
"""The report has something of each of these APIs."""
_TYPES = {
    "html": b"text/html",
    "css": b"text/css",
    "js": b"text/javascript",
    "svg": b"image/svg+xml",
}
_HEADERS = (
    b"Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; "
    b"img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
    b"X-Content-Type-Options: nosniff\r\n"
    b"Cache-Control: no-store\r\n"
)


class StatusRoutes:
    def __init__(self, plane: DataPlane, access: AccessControl) -> None:
        self._plane = plane
        self._access = access
        self._reporter = Reporter(plane)
        self.routes: dict[bytes, Callable[[Exchange], None]] = {b"/status.json": self._report}
        for file in (resources.files("serve_app.frontends.status") / "page").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" + file.name.removesuffix("index.html")
                self.routes[path.encode()] = partial(_send_file, kind, file.read_bytes())

    def _report(self, exchange: Exchange) -> None:
        restrictions = filter(None, map(self._access.restriction, _SHOWN))
        if refusals := sorted(
            {
                restriction.refusal
                for restriction in restrictions
                if not restriction.allows(exchange)
            }
        ):
            exchange.fail(403, "; ".join(refusals), _HEADERS)
            return
        host = (exchange.header(b"host") or b"").decode("latin-1")
        target = curl_target(
            self._plane.settings, self._access.restriction(Category.INFERENCE), host
        )

        async def answer() -> None:
            snapshot = await self._plane.monitoring.snapshot(machines=False)
            # Unlike the protocol's encoder, this one takes a lone surrogate in a reason.
            text = json.dumps(self._reporter.report(snapshot, target), separators=(",", ":"))
            exchange.respond(200, [text.encode()], JSON + _HEADERS)

        in_background(exchange, answer())


def _send_file(kind: bytes, content: bytes, exchange: Exchange) -> None:
    exchange.respond(200, [content], b"Content-Type: %b; charset=utf-8\r\n%b" % (kind, _HEADERS))
