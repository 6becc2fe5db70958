"""KServe v2's gRPC methods."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tritonclient.grpc import service_pb2 as pb

from serve_app.config.access_rules import Category
from serve_app.core import offload
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu.ipc import CudaRegion
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Buffer
from serve_app.frontends.access import AccessControl
from serve_app.frontends.grpc import standard_services
from serve_app.frontends.grpc.call import Call, Method
from serve_app.frontends.grpc.standard_services import HealthService, ReflectionStream
from serve_app.frontends.grpc.stream import InferStream
from serve_app.frontends.reloads import find_again
from serve_app.protocol import grpc_infer, live_settings, metadata, repository
from serve_app.protocol.grpc_framing import CallError, Status
from serve_app.protocol.statistics import model_statistics
from serve_app.repository.load_override import read_override
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry

Table: TypeAlias = dict[Category, dict[str, Method]]
"""A service's methods, by category and name."""
_Encode: TypeAlias = Callable[[ServedModel, str, Response], list[Buffer]]


class GrpcApi:
    stream_class = InferStream

    def __init__(self, plane: DataPlane, registry: RegionRegistry) -> None:
        self._plane = plane
        self._registry = registry
        self._access = AccessControl(plane.settings, "grpc")
        self._streams: set[InferStream] = set()
        self._is_stopping = False
        self._endless: weakref.WeakSet[Call] = weakref.WeakSet()
        """The calls that watch health or use reflection, which only their clients would end."""
        health = self._health = HealthService(plane)
        services: dict[str, Table] = {
            standard_services.INFERENCE: self._table(),
            standard_services.HEALTH: {
                Category.HEALTH: {
                    "Check": Method(health.check),
                    "Watch": Method(self._watch_health),
                }
            },
            standard_services.REFLECTION: {
                Category.METADATA: {"ServerReflectionInfo": Method(on_open=self._open_reflection)}
            },
        }
        listed = [
            (f"/{service}/{name}".encode(), category, method)
            for service, table in services.items()
            for category, methods in table.items()
            for name, method in methods.items()
        ]
        self.categories = {path: category for path, category, _ in listed}
        self._methods = {
            path: (self._access.restriction(category), method) for path, category, method in listed
        }

    def find_method(self, call: Call, path: bytes) -> Method:
        """A call's method, from its headers, before any message is read. Raises CallError."""
        restriction, method = self._methods.get(path, (None, None))
        if method is None:
            cause = f"there is no method {quote(path.decode('latin-1'))}"
            raise CallError(Status.UNIMPLEMENTED, cause)
        if restriction is not None and not restriction.allows(call):
            raise CallError(Status.UNAVAILABLE, restriction.refusal)  # As in Triton.
        return method

    def _table(self) -> Table:
        unary = self._by_name
        return {
            Category.HEALTH: unary(
                ServerLive=self._live, ServerReady=self._ready, ModelReady=self._model_ready
            ),
            Category.METADATA: unary(
                ServerMetadata=self._server_metadata, ModelMetadata=self._model_metadata
            ),
            Category.MODEL_CONFIG: unary(ModelConfig=self._model_config),
            Category.INFERENCE: {
                "ModelInfer": Method(self._infer),
                "ModelStreamInfer": Method(on_open=self._open_stream),
            },
            Category.MODEL_REPOSITORY: unary(
                RepositoryIndex=self._index,
                RepositoryModelLoad=self._load,
                RepositoryModelUnload=self._unload,
            ),
            Category.STATISTICS: unary(ModelStatistics=self._statistics),
            Category.TRACE: unary(TraceSetting=self._trace),
            Category.LOGGING: unary(LogSettings=self._logging),
            Category.SHARED_MEMORY: unary(
                SystemSharedMemoryStatus=self._memory_status,
                SystemSharedMemoryRegister=self._register_memory,
                SystemSharedMemoryUnregister=self._unregister_memory,
                CudaSharedMemoryStatus=self._cuda_status,
                CudaSharedMemoryRegister=self._register_cuda,
                CudaSharedMemoryUnregister=self._unregister_cuda,
            ),
        }

    def _by_name(self, **methods: Callable[[Any], Awaitable[Any]]) -> dict[str, Method]:
        """Unary methods, each for the message that the service's definition gives its name."""
        defined = pb.DESCRIPTOR.pool.FindServiceByName(standard_services.INFERENCE).methods_by_name
        return {
            name: self._unary(getattr(pb, defined[name].input_type.name), method)
            for name, method in methods.items()
        }

    def _unary(self, message_type: Any, method: Callable[[Any], Awaitable[Any]]) -> Method:
        async def answer(call: Call, data: Buffer) -> None:
            message = await offload.run(grpc_infer.parse, message_type, data)
            call.respond([(await method(message)).SerializeToString()])

        return Method(lambda call, data: call.in_background(answer(call, data)))

    async def _live(self, message: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def _ready(self, message: Any) -> Any:
        return pb.ServerReadyResponse(ready=self._plane.ready)

    async def _server_metadata(self, message: Any) -> Any:
        return pb.ServerMetadataResponse(**metadata.server_metadata(self._plane))

    async def _model_ready(self, message: Any) -> Any:
        ready = await self._plane.is_ready(message.name, message.version)
        return pb.ModelReadyResponse(ready=ready)

    async def _model_metadata(self, message: Any) -> Any:
        return metadata.model_metadata_message(self._plane, message.name, message.version)

    async def _model_config(self, message: Any) -> Any:
        return pb.ModelConfigResponse(config=self._plane.find(message.name, message.version).config)

    async def _index(self, message: Any) -> Any:
        repository.check_repository_name(message.repository_name)
        rows = await self._plane.control.index(message.ready)
        return pb.RepositoryIndexResponse(models=map(repository.index_entry, rows))

    async def _load(self, message: Any) -> Any:
        async with self._plane.control_order:
            override = await asyncio.to_thread(read_override, repository.grpc_parameters(message))
        await self._plane.control.load(message.model_name, override)
        return pb.RepositoryModelLoadResponse()

    async def _unload(self, message: Any) -> Any:
        async with self._plane.control_order:
            dependents = repository.with_dependents(repository.grpc_parameters(message))
        await self._plane.control.unload(message.model_name, dependents)
        return pb.RepositoryModelUnloadResponse()

    async def _statistics(self, message: Any) -> Any:
        found = await model_statistics(self._plane, message.name, message.version)
        return pb.ModelStatisticsResponse(model_stats=found)

    async def _trace(self, message: Any) -> Any:
        given = live_settings.trace_from_grpc(message)
        now = await live_settings.trace_settings(self._plane, message.model_name, given)
        return pb.TraceSettingResponse(settings=live_settings.trace_to_grpc(now))

    async def _logging(self, message: Any) -> Any:
        now = await live_settings.log_settings(self._plane, live_settings.log_from_grpc(message))
        return pb.LogSettingsResponse(settings=live_settings.log_to_grpc(now))

    async def _memory_status(self, message: Any) -> Any:
        regions = {each["name"]: each for each in self._registry.status(message.name)}
        return pb.SystemSharedMemoryStatusResponse(regions=regions)

    async def _register_memory(self, message: Any) -> Any:
        await self._registry.register(message.name, message.key, message.offset, message.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def _unregister_memory(self, message: Any) -> Any:
        await self._registry.unregister(message.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def _cuda_status(self, message: Any) -> Any:
        regions = {each["name"]: each for each in self._registry.status(message.name, CudaRegion)}
        return pb.CudaSharedMemoryStatusResponse(regions=regions)

    async def _register_cuda(self, message: Any) -> Any:
        where = (message.raw_handle, message.device_id, message.byte_size)
        await self._registry.register_cuda(message.name, *where)
        return pb.CudaSharedMemoryRegisterResponse()

    async def _unregister_cuda(self, message: Any) -> Any:
        await self._registry.unregister(message.name, CudaRegion)
        return pb.CudaSharedMemoryUnregisterResponse()

    def _infer(self, call: Call, data: Buffer) -> None:
        model = None
        try:
            message, raw = grpc_infer.parse_request(data)
            model = self._find_unary(message)
            request, format = self._decode(model, message, raw, call)
        except RequestError as error:
            if model is not None:
                model.note_refusal(error)
            raise
        except offload.LargeWork:
            call.in_background(self._infer_large(call, data))
        else:
            self._submit(call, model, request, format)

    async def _infer_large(self, call: Call, data: Buffer) -> None:
        message, raw = await offload.in_thread(grpc_infer.parse_request, data)
        model = self._find_unary(message)
        with model.noting_refusals():
            request, format = await offload.in_thread(self._decode, model, message, raw, call)
        model = find_again(self._plane, message.model_name, message.model_version, request)
        self._submit(call, model, request, format)

    def _find_unary(self, message: Any) -> ServedModel:
        model = self._plane.route(message.model_name, message.model_version)
        if model.decoupled:
            error = RequestError(
                f"model {model.name!r} is decoupled: use a stream", Code.UNSUPPORTED
            )
            model.note_refusal(error)
            raise error
        return model

    def _decode(
        self, model: ServedModel, message: Any, raw: Sequence[Buffer], call: Call
    ) -> tuple[Request, grpc_infer.ResponseFormat]:
        return grpc_infer.decode_for(model, message, raw, self._registry)

    def _submit(
        self, call: Call, model: ServedModel, request: Request, format: grpc_infer.ResponseFormat
    ) -> None:
        self._access.apply_headers(request, model, call)
        encode = format.encode_typed if self._plane.settings.grpc_typed_replies else format.encode
        call.on_abort = request.cancel
        model.submit(request, partial(_send_outputs, call, encode, model, request.id))

    def _open_stream(self, call: Call) -> InferStream:
        if self._is_stopping:
            raise CallError(Status.UNAVAILABLE, "the server is stopping")
        if len(self._streams) >= self._plane.settings.max_connections:
            raise CallError(Status.UNAVAILABLE, "the server has too many streams (max_connections)")
        stream = self.stream_class(
            self._plane, self._access, self._registry, call, self._streams.discard
        )
        self._streams.add(stream)
        return stream

    def _watch_health(self, call: Call, data: Buffer) -> None:
        self._endless.add(call)
        self._health.watch(call, data)

    def _open_reflection(self, call: Call) -> ReflectionStream:
        self._endless.add(call)
        return ReflectionStream(call)

    def end_streams(self) -> None:
        """End each stream once its requests are answered. An idle one would hold up a stop."""
        self._is_stopping = True
        for stream in list(self._streams):
            stream.stop_reading()
        for call in list(self._endless):
            call.abort(Status.UNAVAILABLE, "the server is stopping")


def _send_outputs(
    call: Call, encode: _Encode, model: ServedModel, request_id: str, response: Response
) -> None:
    if call.finished:
        return  # The client has left, and may be using its shared memory for another request.
    if response.error is not None:
        call.fail(response.error)
        return
    try:
        parts = encode(model, request_id, response)
    except offload.LargeWork:
        call.in_background(_encode_and_send(call, partial(encode, model, request_id, response)))
    except Exception as error:
        call.fail(error)
    else:
        call.respond(parts)


async def _encode_and_send(call: Call, encode: Callable[[], list[Buffer]]) -> None:
    call.respond(await offload.in_thread(encode))
