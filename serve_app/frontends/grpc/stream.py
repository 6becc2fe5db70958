"""`ModelStreamInfer`: any number of requests and responses on one call."""

import asyncio
from functools import partial
from typing import Any

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import service_pb2 as pb

from serve_app.core import offload
from serve_app.core.errors import Code, RequestError
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Buffer, Tensor, byte_size
from serve_app.frontends.access import AccessControl
from serve_app.frontends.grpc.access import Metadata
from serve_app.frontends.grpc.errors import set_status
from serve_app.frontends.reloads import find_again
from serve_app.protocol import grpc_infer, grpc_wire
from serve_app.routing.data_plane import DataPlane, ServedModel
from serve_app.routing.ordering import ResponseOrder
from serve_app.storage.shared_memory.registry import RegionRegistry

# Past either, no more is read from the client until it has read some of its responses. A request
# that is unfinished counts as large as the largest response so far.
_MAX_UNFINISHED = 10_000
_MAX_UNFINISHED_BYTES = 128 * 2**20
_FIRST_GUESS_BYTES = 2**20
_FINALITY = {
    final: pb.ModelInferResponse(
        parameters={"triton_final_response": pb.InferParameter(bool_param=final)}
    ).SerializeToString()
    for final in (False, True)
}


class _Entry(msgspec.Struct, eq=False):
    """One request of the stream."""

    id: str = ""
    model: ServedModel | None = None
    request: Request | None = None
    format: grpc_infer.ResponseFormat = grpc_infer.PLAIN
    wants_bare_end: bool = False


class InferStream:
    def __init__(
        self, plane: DataPlane, access: AccessControl, registry: RegionRegistry, context: Any
    ) -> None:
        self._plane = plane
        self._access = access
        self._registry = registry
        self._context = context
        metadata = context.invocation_metadata()
        self._headers = Metadata(lambda: metadata)
        self._ends_on_error = self._headers.header(b"triton_grpc_error") == b"true"
        # As in Triton, models that are not decoupled answer in the order in which they were asked.
        self._order = ResponseOrder(errors_wait=True)
        self._unfinished: set[_Entry] = set()
        self._unwritten: asyncio.Queue[tuple[_Entry, Response] | None] = asyncio.Queue()
        self._largest = 0
        self._wrote = asyncio.Event()
        self._reading = spawn(self._read())
        self._reading.add_done_callback(lambda _: self._unwritten.put_nowait(None))

    def stop_reading(self) -> None:
        """Take no more requests. The stream then ends with its last response."""
        self._reading.cancel()

    async def run(self) -> None:
        try:
            while self._unfinished or not self._reading.done():
                item = await self._unwritten.get()
                if item is not None and not await self._write(*item):
                    return
                del item  # An idle stream must not hold its last tensors.
                self._wrote.set()
            if self._reading.cancelled():
                set_status(self._context, RequestError("the server is stopping", Code.UNAVAILABLE))
        except grpc.aio.InternalError:
            pass  # How a write fails when the client has left.
        finally:
            self._reading.cancel()
            for entry in list(self._unfinished):
                if entry.request is not None:
                    entry.request.cancel()

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            await self._submit(data)
            del data
            while self._is_full():
                self._wrote.clear()
                await self._wrote.wait()

    def _is_full(self) -> bool:
        count = len(self._unfinished)
        each = self._largest or _FIRST_GUESS_BYTES
        return count >= _MAX_UNFINISHED or (count > 1 and count * each >= _MAX_UNFINISHED_BYTES)

    async def _submit(self, data: bytes) -> None:
        entry = _Entry()
        self._unfinished.add(entry)
        respond: Respond = partial(self._queue_response, entry)
        try:
            try:
                message, raw = grpc_infer.parse_request(data)
                model = self._find_model(entry, message)
                decoded = grpc_infer.decode(model.signature, message, raw, self._registry)
            except offload.LargeWork:  # The next request is not read meanwhile, so order holds.
                message, raw = await offload.in_thread(grpc_infer.parse_request, data)
                signature = self._find_model(entry, message).signature
                decode = partial(grpc_infer.decode, signature, message, raw, self._registry)
                decoded = await offload.in_thread(decode)
                name, version = message.model_name, message.model_version
                model = entry.model = find_again(self._plane, name, version, decoded[0])
            entry.request, entry.format = decoded
            self._access.apply_headers(entry.request, model, self._headers)
        except asyncio.CancelledError:
            self._unfinished.discard(entry)
            raise
        except Exception as error:
            self._order.take(respond)(Response(error=for_client(error)))
        else:
            model.submit(entry.request, respond if model.decoupled else self._order.take(respond))

    def _find_model(self, entry: _Entry, message: Any) -> ServedModel:
        entry.id, entry.wants_bare_end = message.id, grpc_infer.wants_bare_end(message)
        entry.model = self._plane.find(message.model_name, message.model_version)
        return entry.model

    def _queue_response(self, entry: _Entry, response: Response) -> None:
        self._largest = max(self._largest, 1 + sum(map(_size, response.outputs.values())))
        self._unwritten.put_nowait((entry, response))

    async def _write(self, entry: _Entry, response: Response) -> bool:
        """Send one response. Gives whether the stream goes on."""
        model, error = entry.model, response.error
        body: list[Buffer] = []
        if model is not None:
            typed = self._plane.settings.grpc_typed_replies
            encode = entry.format.encode_typed if typed else entry.format.encode
            try:
                body = await offload.run(encode, model, entry.id, response)
            except RequestError as unsendable:
                error = unsendable
        if error is not None and self._ends_on_error:
            set_status(self._context, error)
            return False
        if entry.wants_bare_end or not (model and model.decoupled and response.is_bare_end):
            await self._context.write(_stream_response(body, entry.id, error, response.final))
        if response.final:
            self._unfinished.discard(entry)
        elif entry.request is not None:
            entry.request.acknowledge()
        return True


def _size(tensor: Tensor) -> int:
    """A tensor's size in bytes. That of many strings is estimated from a sample."""
    if isinstance(tensor, np.ndarray) and tensor.size > offload.MANY_VALUES:
        step = tensor.size // offload.MANY_VALUES
        return step * byte_size(tensor.flat[::step]) if tensor.dtype.hasobject else tensor.nbytes
    return byte_size(tensor)


def _stream_response(body: list[Buffer], id: str, error: RequestError | None, final: bool) -> bytes:
    """A serialized `ModelStreamInferResponse`."""
    cause = b""
    if error is not None:
        message = str(error) or "the model gave an error"
        cause = pb.ModelStreamInferResponse(error_message=message).SerializeToString()
        body.append(pb.ModelInferResponse(id=id).SerializeToString())
    body.append(_FINALITY[final])
    start = grpc_wire.field_start(grpc_wire.INFER_RESPONSE, sum(map(len, body)))
    return b"".join([cause, start, *body])
