"""KServe v2's gRPC methods, and the standard health service."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as pb

from serve_app.awaiting import response_to
from serve_app.control.orders import read_override
from serve_app.data_plane import DataPlane
from serve_app.errors import Code, RequestError, quote
from serve_app.frontends.grpc_errors import set_status
from serve_app.frontends.grpc_lull import Lull
from serve_app.frontends.grpc_stream import InferStream
from serve_app.log import for_client
from serve_app.protocol import grpc_infer, metadata, repository

SERVICE = "inference.GRPCInferenceService"
HEALTH_SERVICE = "grpc.health.v1.Health"

_WATCH_PERIOD_S = 0.5


class GrpcApi:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self.lull = Lull()
        self._streams: set[InferStream] = set()

    def handlers(self) -> dict[str, dict[str, Any]]:
        """The methods of each service."""
        return {
            SERVICE: {
                "ServerLive": self._unary(pb.ServerLiveRequest, self._live),
                "ServerReady": self._unary(pb.ServerReadyRequest, self._ready),
                "ServerMetadata": self._unary(pb.ServerMetadataRequest, self._server_metadata),
                "ModelReady": self._unary(pb.ModelReadyRequest, self._model_ready),
                "ModelMetadata": self._unary(pb.ModelMetadataRequest, self._model_metadata),
                "ModelConfig": self._unary(pb.ModelConfigRequest, self._model_config),
                "ModelInfer": self._unary(pb.ModelInferRequest, self._infer),
                "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
                "RepositoryIndex": self._unary(pb.RepositoryIndexRequest, self._index),
                "RepositoryModelLoad": self._unary(pb.RepositoryModelLoadRequest, self._load),
                "RepositoryModelUnload": self._unary(pb.RepositoryModelUnloadRequest, self._unload),
            },
            HEALTH_SERVICE: {
                "Check": self._unary(health_pb2.HealthCheckRequest, self._check_health),
                "Watch": grpc.unary_stream_rpc_method_handler(
                    self._watch_health, health_pb2.HealthCheckRequest.FromString
                ),
            },
        }

    def _unary(self, message_type: Any, method: Callable[[Any], Awaitable[Any]]) -> Any:
        """A handler that parses the message and turns errors into statuses."""

        async def handle(data: bytes, context: Any) -> bytes:
            try:
                reply: bytes = (
                    await method(grpc_infer.parse(message_type, data))
                ).SerializeToString()
            except Exception as error:
                set_status(context, for_client(error))
                reply = b""
            if self.lull.holding:
                await self.lull.hold_answer()
            return reply

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _live(self, message: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def _ready(self, message: Any) -> Any:
        return pb.ServerReadyResponse(ready=self._plane.ready)

    async def _server_metadata(self, message: Any) -> Any:
        return pb.ServerMetadataResponse(**metadata.server_metadata(self._plane))

    async def _model_ready(self, message: Any) -> Any:
        return pb.ModelReadyResponse(
            ready=await self._plane.is_ready(message.name, message.version)
        )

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
        override = await asyncio.to_thread(read_override, repository.grpc_parameters(message))
        await self._plane.control.load(message.model_name, override)
        return pb.RepositoryModelLoadResponse()

    async def _unload(self, message: Any) -> Any:
        dependents = repository.with_dependents(repository.grpc_parameters(message))
        await self._plane.control.unload(message.model_name, dependents)
        return pb.RepositoryModelUnloadResponse()

    async def _infer(self, message: Any) -> Any:
        model = self._plane.find(message.model_name, message.model_version)
        if model.decoupled:
            raise RequestError(f"model {model.name!r} is decoupled: use a stream", Code.UNSUPPORTED)
        request, classes = grpc_infer.decode(model.signature, message)
        response = await response_to(request, model)
        if response.error is not None:
            # Raising that very error would tie it, and the request's tensors, into a cycle.
            raise for_client(response.error)
        reply = pb.ModelInferResponse()
        grpc_infer.encode(reply, model, request.id, classes, response)
        return reply

    async def _stream_infer(self, messages: Any, context: Any) -> None:
        stream = InferStream(self._plane, context)
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)

    def end_streams(self) -> None:
        """Have each end once its requests are answered. An idle one would hold up a stop."""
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
            if (reply := self._health(message.service)) != last:
                last = reply
                yield reply.SerializeToString()
            if self._plane.stopping:
                return
            await asyncio.sleep(_WATCH_PERIOD_S)
