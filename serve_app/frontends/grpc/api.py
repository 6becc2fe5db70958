"""KServe v2's gRPC methods, and the standard services for health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from tritonclient.grpc import service_pb2 as pb

from serve_app.config.access_rules import Category
from serve_app.core import offload
from serve_app.core.awaiting import response_to
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.log import for_client
from serve_app.core.messages import Request
from serve_app.core.tensors import Buffer
from serve_app.frontends.access import AccessControl
from serve_app.frontends.grpc.access import Metadata, RestrictedServices, Table
from serve_app.frontends.grpc.errors import set_status
from serve_app.frontends.grpc.quiesce import Quiescer
from serve_app.frontends.grpc.stream import InferStream
from serve_app.frontends.reloads import find_again
from serve_app.protocol import grpc_infer, live_settings, metadata, repository
from serve_app.protocol.statistics import model_statistics
from serve_app.repository.load_override import read_override
from serve_app.routing.data_plane import DataPlane, ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry, refuse_cuda

SERVICE = "inference.GRPCInferenceService"
HEALTH_SERVICE = "grpc.health.v1.Health"


class GrpcApi:
    def __init__(self, plane: DataPlane, registry: RegionRegistry) -> None:
        self._plane = plane
        self._registry = registry
        self._access = AccessControl(plane.settings, "grpc")
        self.quiescer = Quiescer()
        self._streams: set[InferStream] = set()

    def handler(self) -> RestrictedServices:
        health = health_pb2.HealthCheckRequest
        check = self._unary(health, self._check_health)
        watch = grpc.unary_stream_rpc_method_handler(self._watch_health, health.FromString)
        services: dict[str, Table] = {
            SERVICE: self._table(),
            HEALTH_SERVICE: {Category.HEALTH: {"Check": check, "Watch": watch}},
        }
        servicer = reflection.aio.ReflectionServicer([*services, reflection.SERVICE_NAME])
        reflect = grpc.stream_stream_rpc_method_handler(
            servicer.ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        services[reflection.SERVICE_NAME] = {Category.METADATA: {"ServerReflectionInfo": reflect}}
        return RestrictedServices(self._access, services)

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
                "ModelInfer": self._handler(self._infer),
                "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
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

    def _by_name(self, **methods: Callable[[Any], Awaitable[Any]]) -> dict[str, Any]:
        """Unary handlers, each for the message that the service's definition gives its name."""
        defined = pb.DESCRIPTOR.pool.FindServiceByName(SERVICE).methods_by_name
        return {
            name: self._unary(getattr(pb, defined[name].input_type.name), method)
            for name, method in methods.items()
        }

    def _unary(self, message_type: Any, method: Callable[[Any], Awaitable[Any]]) -> Any:
        async def with_messages(data: bytes, context: Any) -> bytes:
            message = await offload.run(grpc_infer.parse, message_type, data)
            return bytes((await method(message)).SerializeToString())

        return self._handler(with_messages)

    def _handler(self, method: Callable[[bytes, Any], Awaitable[bytes]]) -> Any:
        """A unary handler that turns the method's errors into statuses."""

        async def handle(data: bytes, context: Any) -> bytes:
            try:
                reply = await method(data, context)
            except Exception as error:
                set_status(context, for_client(error))
                reply = b""
            if self.quiescer.holding:
                await self.quiescer.hold_answer()
            return reply

        return grpc.unary_unary_rpc_method_handler(handle)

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
        fields = metadata.model_metadata(self._plane, message.name, message.version)
        return pb.ModelMetadataResponse(**fields)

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
        return pb.CudaSharedMemoryStatusResponse()

    async def _register_cuda(self, message: Any) -> Any:
        refuse_cuda()

    async def _unregister_cuda(self, message: Any) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()

    async def _infer(self, data: bytes, context: Any) -> bytes:
        headers = Metadata(context.invocation_metadata)
        try:
            message, raw = grpc_infer.parse_request(data)
            model = self._find_unary(message)
            request, format = self._decode(model, message, raw, headers)
        except offload.LargeWork:
            message, raw = await offload.in_thread(grpc_infer.parse_request, data)
            model = self._find_unary(message)
            metadata = context.invocation_metadata()  # The context is not for other threads.
            headers = Metadata(lambda: metadata)
            request, format = await offload.in_thread(self._decode, model, message, raw, headers)
            model = find_again(self._plane, message.model_name, message.model_version, request)
        self._access.apply_headers(request, model, headers)
        response = await response_to(request, model)
        if response.error is not None:
            # Raising that very error would tie it, and the request's tensors, into a cycle.
            raise for_client(response.error)
        encode = format.encode_typed if self._plane.settings.grpc_typed_replies else format.encode
        try:
            return b"".join(encode(model, request.id, response))
        except offload.LargeWork:
            return await offload.in_thread(lambda: b"".join(encode(model, request.id, response)))

    def _find_unary(self, message: Any) -> ServedModel:
        model = self._plane.find(message.model_name, message.model_version)
        if model.decoupled:
            raise RequestError(f"model {model.name!r} is decoupled: use a stream", Code.UNSUPPORTED)
        return model

    def _decode(
        self, model: ServedModel, message: Any, raw: Sequence[Buffer], headers: Metadata
    ) -> tuple[Request, grpc_infer.ResponseFormat]:
        return grpc_infer.decode(model.signature, message, raw, self._registry)

    async def _stream_infer(self, messages: Any, context: Any) -> None:
        if len(self._streams) >= self._plane.settings.max_connections:
            cause = "the server has too many streams (max_connections)"
            set_status(context, RequestError(cause, Code.UNAVAILABLE))
            return
        stream = InferStream(self._plane, self._access, self._registry, context)
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)

    def end_streams(self) -> None:
        """End each stream once its requests are answered. An idle one would hold up a stop."""
        for stream in self._streams:
            stream.stop_reading()

    def _health(self, service: str) -> Any:
        reply = health_pb2.HealthCheckResponse
        if service not in ("", SERVICE):
            return reply(status=reply.SERVICE_UNKNOWN)
        return reply(status=reply.SERVING if self._plane.ready else reply.NOT_SERVING)

    async def _check_health(self, message: Any) -> Any:
        reply = self._health(message.service)
        if reply.status == reply.SERVICE_UNKNOWN:
            raise RequestError(f"there is no service {quote(message.service)}", Code.NOT_FOUND)
        return reply

    async def _watch_health(self, message: Any, context: Any) -> AsyncIterator[bytes]:
        last = None
        while True:
            changed, stopping = self._plane.changed.next_change(), self._plane.stopping
            if (reply := self._health(message.service)) != last:
                last = reply
                yield reply.SerializeToString()
            if stopping:
                return
            await changed.wait()
