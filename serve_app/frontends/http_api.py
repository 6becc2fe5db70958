"""KServe v2's HTTP routes."""

import asyncio
import functools
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from serve_app.data_plane import DataPlane, Model
from serve_app.errors import Code, RequestError, quote
from serve_app.frontends import http_generate
from serve_app.frontends.http_connection import JSON, Exchange
from serve_app.frontends.http_errors import fail, in_background
from serve_app.frontends.http_repository import RepositoryRoutes
from serve_app.messages import Response
from serve_app.protocol import compression, generate, http_infer, json_text, metadata
from serve_app.repository.config_json import config_to_dict
from serve_app.tensors import Buffer

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_MODEL_PATH = re.compile(r"(/v2(?:/repository)?/models/)([^/]+)(?:/versions/([^/]+))?(/[^/]+)?")
_INLINE_COMPRESSION_BYTES = 16 * 1024  # Above this, zlib gets a thread and frees the loop.


@functools.lru_cache(maxsize=512)
def _route(target: bytes) -> tuple[str, str, str]:
    """A request target's route, with {model} for the name and version, and those two."""
    path = target.decode(errors="replace").partition("?")[0]
    if found := _MODEL_PATH.fullmatch(path):
        start, name, version, action = found.groups("")
        return start + "{model}" + action, unquote(name), unquote(version)
    return path, "", ""


class HttpApi:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        control = RepositoryRoutes(plane)
        self._routes: dict[str, tuple[bytes, Callable[[Exchange, str, str], None]]] = {
            "/v2": (b"GET", self._server_metadata),
            "/v2/health/live": (b"GET", self._live),
            "/v2/health/ready": (b"GET", self._ready),
            "/v2/models/{model}": (b"GET", self._model_metadata),
            "/v2/models/{model}/ready": (b"GET", self._model_ready),
            "/v2/models/{model}/config": (b"GET", self._model_config),
            "/v2/models/{model}/infer": (b"POST", self._infer),
            "/v2/models/{model}/generate": (b"POST", self._generate),
            "/v2/models/{model}/generate_stream": (b"POST", self._generate_stream),
            "/v2/repository/index": (b"POST", control.index),
            "/v2/repository/models/{model}/load": (b"POST", control.load),
            "/v2/repository/models/{model}/unload": (b"POST", control.unload),
            "/-/healthz": (b"GET", self._healthz),
        }

    def handle(self, exchange: Exchange) -> None:
        route, name, version = _route(exchange.target)
        if route not in self._routes:
            exchange.fail(404, f"there is no route {quote(exchange.target.decode('latin-1'))}")
            return
        method, handler = self._routes[route]
        coding = exchange.headers.get(b"content-encoding", b"identity").lower()
        if exchange.method != method:
            exchange.fail(405, f"this route takes {method.decode()}", b"Allow: %b\r\n" % method)
        elif coding in compression.CODINGS and exchange.body:
            in_background(exchange, self._decompress_and_handle(exchange, coding))
        elif coding != b"identity" and exchange.body:
            exchange.fail(415, "Content-Encoding must be gzip, deflate or identity")
        else:
            try:
                handler(exchange, name, version)
            except Exception as error:
                fail(exchange, error)

    async def _decompress_and_handle(self, exchange: Exchange, coding: bytes) -> None:
        limit = self._plane.settings.http_max_input_size
        exchange.body = await asyncio.to_thread(
            compression.decompress, coding, exchange.body, limit
        )
        del exchange.headers[b"content-encoding"]
        self.handle(exchange)

    def _live(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond(200)

    def _healthz(self, exchange: Exchange, name: str, version: str) -> None:
        """Serve's proxy has this route, and KubeRay probes it."""
        if self._plane.leaving:
            raise RequestError("this ingress is draining", Code.UNAVAILABLE)
        exchange.respond(200, [b"success"], b"Content-Type: text/plain\r\n")

    def _ready(self, exchange: Exchange, name: str, version: str) -> None:
        if not self._plane.ready:
            unready = sorted(self._plane.unready())
            raise RequestError(f"not ready: {unready}" if unready else "the server is stopping")
        exchange.respond(200)

    def _model_ready(self, exchange: Exchange, name: str, version: str) -> None:
        async def ask() -> None:
            if not await self._plane.is_ready(name, version):
                raise RequestError(f"model {quote(name)} is not ready")
            exchange.respond(200)

        in_background(exchange, ask())

    def _server_metadata(self, exchange: Exchange, name: str, version: str) -> None:
        _send_json(exchange, metadata.server_metadata(self._plane))

    def _model_metadata(self, exchange: Exchange, name: str, version: str) -> None:
        _send_json(exchange, metadata.model_metadata(self._plane, name, version))

    def _model_config(self, exchange: Exchange, name: str, version: str) -> None:
        _send_json(exchange, config_to_dict(self._plane.find(name, version).config))

    def _infer(self, exchange: Exchange, name: str, version: str) -> None:
        model = self._plane.find(name, version)
        if model.decoupled:
            message = f"model {name!r} is decoupled: use generate_stream, or a gRPC stream"
            raise RequestError(message, Code.UNSUPPORTED)
        header_length = exchange.headers.get(b"inference-header-content-length")
        request, form = http_infer.decode(model.signature, exchange.body, header_length)
        exchange.body = b""
        exchange.on_abort = request.cancel
        model.submit(request, functools.partial(_send_outputs, exchange, model, request.id, form))

    def _generate(self, exchange: Exchange, name: str, version: str) -> None:
        model = self._plane.find(name, version)
        request = generate.decode(model.signature, exchange.body)
        in_background(exchange, http_generate.answer_once(exchange, model, request))

    def _generate_stream(self, exchange: Exchange, name: str, version: str) -> None:
        model = self._plane.find(name, version)
        request = generate.decode(model.signature, exchange.body)
        in_background(exchange, http_generate.answer_with_events(exchange, model, request))


def _send_json(exchange: Exchange, value: Any) -> None:
    exchange.respond(200, [json_text.encode(value)])


def _send_outputs(
    exchange: Exchange,
    model: Model,
    request_id: str,
    form: http_infer.ReplyForm,
    response: Response,
) -> None:
    if response.error is not None:
        fail(exchange, response.error)
        return
    try:
        parts = http_infer.encode(model, request_id, form, response)
    except Exception as error:
        fail(exchange, error)
        return
    headers = _BINARY % len(parts[0]) if len(parts) > 1 else JSON
    accepted = exchange.headers.get(b"accept-encoding")
    coding = accepted and compression.choose(accepted)
    if not coding:
        exchange.respond(200, parts, headers)
        return
    headers += b"Content-Encoding: %b\r\n" % coding
    if sum(map(len, parts)) < _INLINE_COMPRESSION_BYTES:
        exchange.respond(200, compression.compress(coding, parts), headers)
    else:
        in_background(exchange, _compress_and_send(exchange, coding, parts, headers))


async def _compress_and_send(
    exchange: Exchange, coding: bytes, parts: list[Buffer], headers: bytes
) -> None:
    exchange.respond(200, await asyncio.to_thread(compression.compress, coding, parts), headers)
