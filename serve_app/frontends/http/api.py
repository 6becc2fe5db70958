"""KServe v2's HTTP routes."""

import asyncio
import functools
import re
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import unquote

from serve_app.config.access_rules import Category
from serve_app.config.model_config_json import config_to_dict
from serve_app.core import offload
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu.ipc import CudaRegion
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Buffer
from serve_app.frontends.access import AccessControl, Restriction
from serve_app.frontends.http import extensions
from serve_app.frontends.http.exchange import JSON, Exchange, fail, in_background
from serve_app.frontends.http.generate import Answer, answer_once, answer_with_events
from serve_app.frontends.http.openai import OpenAiRoutes
from serve_app.frontends.reloads import find_again
from serve_app.protocol import compression, generate, http_infer, metadata, openapi, shared_tensors
from serve_app.protocol.http_infer import ResponseFormat
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.region import Region
from serve_app.storage.shared_memory.registry import RegionRegistry

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_MODEL_PATH = re.compile(r"(/v2/(?:repository/)?[a-z]+/)([^/]+)(?:/versions/([^/]+))?(/.+)?")
_REGION_PATH = re.compile(r"(/v2/(?:system|cuda)sharedmemory/region/)([^/]+)(/.+)")
GET, POST = (b"GET",), (b"POST",)

Handler: TypeAlias = Callable[[Exchange, str, str], None]
"""A route's handler gets the name and the version that are in the path."""
_Methods: TypeAlias = tuple[bytes, ...]
UrlTable: TypeAlias = dict[Category, dict[str, tuple[_Methods, Handler]]]
_Route: TypeAlias = tuple[Restriction | None, _Methods, Handler, Category]


class HttpApi:
    def __init__(self, plane: DataPlane, registry: RegionRegistry) -> None:
        self.access = AccessControl(plane.settings, "http")
        self._plane = plane
        self._registry = registry
        self._routes: dict[str, _Route] = {
            path: (self.access.restriction(category), methods, handler, category)
            for category, routes in self._table().items()
            for path, (methods, handler) in routes.items()
        }
        # Probes carry no secret.
        self._routes["/-/healthz"] = (None, GET, self._healthz, Category.HEALTH)
        self._route = functools.lru_cache(maxsize=512)(self._find_route)

    def _table(self) -> UrlTable:
        """Every route. In a path, {model} stands for a name, with or without a version."""
        control = extensions.RepositoryRoutes(self._plane)
        memory = extensions.SharedMemoryRoutes(self._registry, Region)
        cuda = extensions.SharedMemoryRoutes(self._registry, CudaRegion)
        telemetry = extensions.TelemetryRoutes(self._plane)
        openai = OpenAiRoutes(self._plane, self.access)
        generate_once = functools.partial(self._generate, answer_once)
        generate_stream = functools.partial(self._generate, answer_with_events)
        return {
            Category.HEALTH: {
                "/v2/health/live": (GET, self._live),
                "/v2/health/ready": (GET, self._ready),
                "/v2/models/{model}/ready": (GET, self._model_ready),
            },
            Category.METADATA: {
                "/v2": (GET, self._server_metadata),
                "/v2/models/{model}": (GET, self._model_metadata),
                "/openapi.json": (GET, self._openapi),
                "/v1/models": (GET, openai.list_models),
                "/v1/models/{model}": (GET, openai.one_model),
            },
            Category.MODEL_CONFIG: {"/v2/models/{model}/config": (GET, self._model_config)},
            Category.INFERENCE: {
                "/v2/models/{model}/infer": (POST, self._infer),
                "/v2/models/{model}/generate": (POST, generate_once),
                "/v2/models/{model}/generate_stream": (POST, generate_stream),
                "/v1/chat/completions": (POST, openai.chat),
                "/v1/completions": (POST, openai.completions),
                "/v1/embeddings": (POST, openai.embeddings),
                "/v1/rerank": (POST, openai.rerank),
                "/v2/rerank": (POST, openai.rerank),  # Where Cohere's newer clients look.
            },
            Category.MODEL_REPOSITORY: {
                "/v2/repository/index": (POST, control.index),
                "/v2/repository/models/{model}/load": (POST, control.load),
                "/v2/repository/models/{model}/unload": (POST, control.unload),
            },
            Category.STATISTICS: {
                "/v2/models/stats": (GET, telemetry.statistics),
                "/v2/models/{model}/stats": (GET, telemetry.statistics),
            },
            Category.TRACE: {
                "/v2/trace/setting": (GET + POST, telemetry.trace),
                "/v2/models/{model}/trace/setting": (GET + POST, telemetry.trace),
            },
            Category.LOGGING: {"/v2/logging": (GET + POST, telemetry.logging)},
            Category.SHARED_MEMORY: {
                "/v2/systemsharedmemory/status": (GET, memory.status),
                "/v2/systemsharedmemory/unregister": (POST, memory.unregister),
                "/v2/systemsharedmemory/region/{region}/status": (GET, memory.status),
                "/v2/systemsharedmemory/region/{region}/register": (POST, memory.register),
                "/v2/systemsharedmemory/region/{region}/unregister": (POST, memory.unregister),
                "/v2/cudasharedmemory/status": (GET, cuda.status),
                "/v2/cudasharedmemory/unregister": (POST, cuda.unregister),
                "/v2/cudasharedmemory/region/{region}/status": (GET, cuda.status),
                "/v2/cudasharedmemory/region/{region}/register": (POST, cuda.register_cuda),
                "/v2/cudasharedmemory/region/{region}/unregister": (POST, cuda.unregister),
            },
        }

    def _find_route(self, target: bytes) -> tuple[_Route | None, str, str]:
        """A target's route, and the name and version in it. A fixed path wins over a name."""
        path = target.decode(errors="replace").partition("?")[0]
        name = version = ""
        if "{" in path or path not in self._routes:
            if found := _REGION_PATH.fullmatch(path):
                start, name, action = found.groups()
                path = start + "{region}" + action
            elif found := _MODEL_PATH.fullmatch(path):
                start, name, version, action = found.groups("")
                path = start + "{model}" + action
            elif path.startswith("/v1/models/"):
                path, name = "/v1/models/{model}", path.removeprefix("/v1/models/")
        return self._routes.get(path), unquote(name), unquote(version)

    def category_of(self, target: bytes) -> Category | None:
        route = self._route(target)[0]
        return route[3] if route else None

    def handle(self, exchange: Exchange) -> None:
        route, name, version = self._route(exchange.target)
        if route is None:
            exchange.fail(404, f"there is no route {quote(exchange.target.decode('latin-1'))}")
            return
        restriction, methods, handler, _ = route
        coding = exchange.headers.get(b"content-encoding")
        if restriction is not None and not restriction.allows(exchange):
            exchange.fail(403, restriction.refusal)
        elif exchange.method not in methods:
            allowed = b", ".join(methods)
            exchange.fail(405, f"this route takes {allowed.decode()}", b"Allow: %b\r\n" % allowed)
        elif coding is not None and exchange.body and coding.lower() != b"identity":
            if coding.lower() in compression.CODINGS:
                in_background(exchange, self._decompress_and_handle(exchange, coding.lower()))
            else:
                exchange.fail(415, "Content-Encoding must be gzip, deflate or identity")
        else:
            try:
                handler(exchange, name, version)
            except Exception as error:
                fail(exchange, error)

    async def _decompress_and_handle(self, exchange: Exchange, coding: bytes) -> None:
        body, limit = exchange.body, self._plane.settings.http_max_input_size
        exchange.body = await asyncio.to_thread(compression.decompress, coding, body, limit)
        exchange.headers = exchange.headers | {b"content-encoding": b"identity"}
        self.handle(exchange)

    def _live(self, exchange: Exchange, name: str, version: str) -> None:
        _say_healthy(exchange, {"live": True})

    def _healthz(self, exchange: Exchange, name: str, version: str) -> None:
        """Serve's proxy has this route, and KubeRay probes it."""
        if self._plane.draining:
            raise RequestError("this ingress is draining", Code.UNAVAILABLE)
        exchange.respond(200, [b"success"], b"Content-Type: text/plain\r\n")

    def _ready(self, exchange: Exchange, name: str, version: str) -> None:
        if not self._plane.ready:
            unready = sorted(self._plane.unready())
            why = "the server is stopping" if self._plane.stopping else "a model is not ready"
            raise RequestError(f"not ready: {unready}" if unready else why)
        _say_healthy(exchange, {"ready": True})

    def _model_ready(self, exchange: Exchange, name: str, version: str) -> None:
        async def check() -> None:
            if not await self._plane.is_ready(name, version):
                raise RequestError(f"model {quote(name)} is not ready")
            _say_healthy(exchange, {"name": name, "ready": True})

        in_background(exchange, check())

    def _server_metadata(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json(metadata.server_metadata(self._plane))

    def _model_metadata(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json(metadata.model_metadata(self._plane, name, version))

    def _openapi(self, exchange: Exchange, name: str, version: str) -> None:
        routes = {path: (route[1], route[3]) for path, route in self._routes.items()}
        served = list(map(self._plane.find, openapi.callable_names(self._plane.models)))
        has_keys = self._plane.settings.api_keys is not None

        async def answer() -> None:
            exchange.respond(
                200, [await asyncio.to_thread(openapi.describe, routes, served, has_keys)]
            )

        in_background(exchange, answer())

    def _model_config(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json(config_to_dict(self._plane.find(name, version).config))

    def _infer(self, exchange: Exchange, name: str, version: str) -> None:
        model = self._plane.route(name, version)
        try:
            if model.decoupled:
                message = f"model {name!r} is decoupled: use generate_stream, or a gRPC stream"
                raise RequestError(message, Code.UNSUPPORTED)
            request, format = self._decode(model, exchange)
        except RequestError as error:
            model.note_refusal(error)
            raise
        except offload.LargeWork:
            in_background(exchange, self._infer_large(exchange, model, name, version))
        else:
            self._submit(exchange, model, request, format)

    async def _infer_large(
        self, exchange: Exchange, model: ServedModel, name: str, version: str
    ) -> None:
        with model.noting_refusals():
            request, format = await offload.in_thread(self._decode, model, exchange)
        self._submit(exchange, find_again(self._plane, name, version, request), request, format)

    def _submit(
        self, exchange: Exchange, model: ServedModel, request: Request, format: ResponseFormat
    ) -> None:
        self.access.apply_headers(request, model, exchange)
        exchange.body = b""
        exchange.on_abort = request.cancel
        model.submit(request, functools.partial(_send_outputs, exchange, model, request.id, format))

    def _decode(self, model: ServedModel, exchange: Exchange) -> tuple[Request, ResponseFormat]:
        header_length = exchange.headers.get(http_infer.HEADER_LENGTH)
        decoded = http_infer.decode(model.signature, exchange.body, header_length, self._registry)
        if decoded[0].cuda_outputs is not None:
            shared_tensors.route_cuda_tensors(self._registry, decoded[0], model)
        return decoded

    def _generate(self, answer: Answer, exchange: Exchange, name: str, version: str) -> None:
        async def decode_and_answer() -> None:
            model = self._plane.route(name, version)
            with model.noting_refusals():
                try:
                    request = generate.decode(model.signature, exchange.body)
                except offload.LargeWork:
                    request = await offload.in_thread(
                        generate.decode, model.signature, exchange.body
                    )
                    model = find_again(self._plane, name, version, request)
            self.access.apply_headers(request, model, exchange)
            exchange.body = b""
            await answer(exchange, model, request)

        in_background(exchange, decode_and_answer())


def _say_healthy(exchange: Exchange, body: dict[str, object]) -> None:
    """The specification has a body, and Triton has none. The client's `Accept` header decides.

    KServe's client sends one. `tritonclient` does not, and would drop its connection over a body.
    """
    if exchange.header(b"accept"):
        exchange.respond_json(body)
    else:
        exchange.respond(200)


def _send_outputs(
    exchange: Exchange,
    model: ServedModel,
    request_id: str,
    format: ResponseFormat,
    response: Response,
) -> None:
    if response.error is not None:
        fail(exchange, response.error)
        return
    if exchange.on_abort is None:
        return  # The client has left, and may be using its shared memory for another request.
    try:
        parts = format.encode(model, request_id, response)
    except offload.LargeWork:
        encode = functools.partial(format.encode, model, request_id, response)
        in_background(exchange, _encode_and_send(exchange, encode))
    except Exception as error:
        fail(exchange, error)
    else:
        _send(exchange, parts)


async def _encode_and_send(exchange: Exchange, encode: Callable[[], list[Buffer]]) -> None:
    _send(exchange, await offload.in_thread(encode))


def _send(exchange: Exchange, parts: list[Buffer]) -> None:
    headers = _BINARY % len(parts[0]) if len(parts) > 1 else JSON
    accepted = exchange.headers.get(b"accept-encoding")
    coding = compression.choose(accepted) if accepted else None
    if not coding:
        exchange.respond(200, parts, headers)
        return
    headers += b"Content-Encoding: %b\r\n" % coding
    if sum(map(len, parts)) < compression.INLINE_BYTES:
        exchange.respond(200, compression.compress(coding, parts), headers)
    else:
        in_background(exchange, _compress_and_send(exchange, coding, parts, headers))


async def _compress_and_send(
    exchange: Exchange, coding: bytes, parts: list[Buffer], headers: bytes
) -> None:
    exchange.respond(200, await asyncio.to_thread(compression.compress, coding, parts), headers)
