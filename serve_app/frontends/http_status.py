"""The status page's routes."""

import json
from collections.abc import Callable
from functools import partial
from importlib import resources

from serve_app.access.guard import Guard
from serve_app.access.rules import Category
from serve_app.data_plane import DataPlane
from serve_app.frontends.http_errors import in_background
from serve_app.frontends.http_exchange import JSON, Exchange
from serve_app.status.curl import door_of
from serve_app.status.report import Reporter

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
    def __init__(self, plane: DataPlane, guard: Guard) -> None:
        self._plane = plane
        self._guard = guard
        self._reporter = Reporter(plane)
        self.routes: dict[bytes, Callable[[Exchange], None]] = {b"/status.json": self._report}
        for file in (resources.files("serve_app.status") / "page").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" + file.name.removesuffix("index.html")
                self.routes[path.encode()] = partial(_send_file, kind, file.read_bytes())

    def _report(self, exchange: Exchange) -> None:
        locks = filter(None, map(self._guard.lock, _SHOWN))
        if refusals := sorted({lock.refusal for lock in locks if not lock.opens_for(exchange)}):
            exchange.fail(403, "; ".join(refusals), _HEADERS)
            return
        host = (exchange.header(b"host") or b"").decode("latin-1")
        door = door_of(self._plane.settings, self._guard.lock(Category.INFERENCE), host)

        async def answer() -> None:
            snapshot = await self._plane.operations.snapshot(machines=False)
            # Unlike the protocol's encoder, this one takes a lone surrogate in a reason.
            text = json.dumps(self._reporter.report(snapshot, door), separators=(",", ":"))
            exchange.respond(200, [text.encode()], JSON + _HEADERS)

        in_background(exchange, answer())


def _send_file(kind: bytes, content: bytes, exchange: Exchange) -> None:
    exchange.respond(200, [content], b"Content-Type: %b; charset=utf-8\r\n%b" % (kind, _HEADERS))
