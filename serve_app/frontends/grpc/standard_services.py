"""gRPC's standard services for health and reflection."""

from typing import Any

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.tensors import Buffer
from serve_app.frontends.grpc.call import Call
from serve_app.protocol import grpc_infer
from serve_app.protocol.grpc_framing import LARGE_MESSAGE_BYTES
from serve_app.routing.data_plane import DataPlane

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
REFLECTION: str = reflection.SERVICE_NAME

_Health = health_pb2.HealthCheckResponse


class HealthService:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def _health(self, service: str) -> Any:
        if service not in ("", INFERENCE):
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.SERVING if self._plane.ready else _Health.NOT_SERVING)

    def check(self, call: Call, data: Buffer) -> None:
        service = _parse_small(health_pb2.HealthCheckRequest, data).service
        reply = self._health(service)
        if reply.status == _Health.SERVICE_UNKNOWN:
            raise RequestError(f"there is no service {quote(service)}", Code.NOT_FOUND)
        call.respond([reply.SerializeToString()])

    def watch(self, call: Call, data: Buffer) -> None:
        service = _parse_small(health_pb2.HealthCheckRequest, data).service
        call.in_background(self._report_changes(call, service))

    async def _report_changes(self, call: Call, service: str) -> None:
        last = None
        while True:
            changed = self._plane.changed.next_change()
            if (reply := self._health(service)) != last:
                last = reply
                call.send([reply.SerializeToString()])
            if self._plane.stopping:
                call.finish()
                return
            await changed.wait()


class ReflectionStream:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._servicer = reflection.ReflectionServicer([INFERENCE, HEALTH, REFLECTION])

    def message_received(self, message: Buffer) -> None:
        request = _parse_small(reflection_pb2.ServerReflectionRequest, message)
        for reply in self._servicer.ServerReflectionInfo([request], None):
            self._call.send([reply.SerializeToString()])
        if self._call.is_behind:
            self._call.pause_reading()
            self._call.when_sent(self._call.resume_reading)

    def input_ended(self) -> None:
        self._call.finish()


def _parse_small(message_type: Any, data: Buffer) -> Any:
    if len(data) > LARGE_MESSAGE_BYTES:
        raise RequestError(f"a {message_type.__name__} has at most {LARGE_MESSAGE_BYTES} bytes")
    return grpc_infer.parse(message_type, data)
