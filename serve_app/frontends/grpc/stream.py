"""`ModelStreamInfer`: any number of requests and responses on one call."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from tritonclient.grpc import service_pb2 as pb

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response
from serve_app.core.tasks import Tasks
from serve_app.core.tensors import Buffer, Tensor, byte_size
from serve_app.frontends.access import AccessControl
from serve_app.frontends.grpc.call import NO_ROOM, Call
from serve_app.frontends.reloads import find_again
from serve_app.protocol import grpc_infer, grpc_wire
from serve_app.protocol.grpc_framing import Status
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.ordering import ResponseOrder
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry

# Past either, no more is read from the client until it has read some of its responses.
_MAX_UNFINISHED = 10_000
_MAX_UNFINISHED_BYTES = 128 * 2**20
_FIRST_GUESS_BYTES = 2**20
_DECAY = 0.99
"""An answer that is yet to come counts as the largest so far, times this for each one since."""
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
    is_in_sequence: bool = False
    is_admitted: bool = False
    """Whether it has been counted against the rate of an API key."""
    held_bytes: int = 0


class InferStream:
    def __init__(
        self,
        plane: DataPlane,
        access: AccessControl,
        registry: RegionRegistry,
        call: Call,
        on_end: Callable[["InferStream"], None],
    ) -> None:
        self._plane = plane
        self._access = access
        self._registry = registry
        self._call = call
        self._on_end = on_end
        self._ends_on_error = call.header(b"triton_grpc_error") == b"true"
        # As in Triton, models that are not decoupled answer in the order in which they were asked.
        self._order = ResponseOrder(errors_wait=True)
        self._unfinished: set[_Entry] = set()
        self._unwritten: deque[tuple[_Entry, Response]] = deque()
        self._is_writing = self._is_paused = False
        self._in_sequences = 0  # How many of the unfinished requests are.
        self._expected_bytes: float | None = None
        self._held_bytes = 0  # Of the responses that wait for their turn, or for the client.
        self._outcome: tuple[Status, str] | None = None  # Set when no more requests will come.
        self._tasks = Tasks()
        call.on_abort = self._end

    # Requests.

    def message_received(self, message: Buffer) -> None:
        entry = _Entry()
        self._unfinished.add(entry)
        try:
            parsed, raw = grpc_infer.parse_request(message)
            model = self._find_model(entry, parsed)
            decoded = grpc_infer.decode_for(model, parsed, raw, self._registry)
            self._submit(entry, model, *decoded)
        except offload.LargeWork:
            self._call.pause_reading()  # So the order holds.
            self._tasks.spawn(self._receive_large(entry, message))
        except Exception as error:
            self._refuse(entry, error)
        if not self._is_paused and self._is_full():
            self._is_paused = True
            self._call.pause_reading()

    async def _receive_large(self, entry: _Entry, message: Buffer) -> None:
        try:
            parsed, raw = await offload.in_thread(grpc_infer.parse_request, message)
            model = self._find_model(entry, parsed)
            decode = partial(grpc_infer.decode_for, model, parsed, raw, self._registry)
            request, format = await offload.in_thread(decode)
            model = find_again(self._plane, parsed.model_name, parsed.model_version, request)
            self._submit(entry, model, request, format)
        except Exception as error:
            self._refuse(entry, error)
        self._call.resume_reading()

    def _find_model(self, entry: _Entry, message: Any) -> ServedModel:
        entry.id, entry.wants_bare_end = message.id, grpc_infer.wants_bare_end(message)
        entry.model = self._plane.route(message.model_name, message.model_version)
        return entry.model

    def _submit(
        self, entry: _Entry, model: ServedModel, request: Request, format: grpc_infer.ResponseFormat
    ) -> None:
        self._access.apply_headers(request, model, self._call)
        entry.model, entry.request, entry.format = model, request, format
        respond: Respond = partial(self._queue_response, entry)
        if request.correlation_id:
            entry.is_in_sequence = True
            self._in_sequences += 1
        if not model.decoupled:
            respond = partial(self._hold, entry, self._order.take(respond))
        model.submit(request, respond)

    def _refuse(self, entry: _Entry, error: Exception) -> None:
        if entry.model is not None and isinstance(error, RequestError):
            entry.model.note_refusal(error)
        self._order.take(partial(self._queue_response, entry))(Response(error=for_client(error)))

    def _is_full(self) -> bool:
        count = len(self._unfinished)
        if count >= _MAX_UNFINISHED or self._held_bytes >= _MAX_UNFINISHED_BYTES:
            return True
        # A sequence's request may be waiting for a slot, which only a later request will free.
        count -= self._in_sequences
        each = _FIRST_GUESS_BYTES if self._expected_bytes is None else self._expected_bytes
        return count > 1 and count * each >= _MAX_UNFINISHED_BYTES

    # Responses.

    def _hold(self, entry: _Entry, respond: Respond, response: Response) -> None:
        """Count an answer until it is written. A decoupled model has flow control of its own."""
        if self._call.finished:
            return
        size = entry.held_bytes = sum(map(_size, response.outputs.values()))
        if response.error is None:
            self._expected_bytes = max(size, (self._expected_bytes or 0) * _DECAY)
        held_before = self._held_bytes
        self._held_bytes += size
        if self._call.count_unsent(size) or held_before < _MAX_UNFINISHED_BYTES:
            respond(response)
        else:
            self._call.abort(Status.UNAVAILABLE, NO_ROOM)

    def _queue_response(self, entry: _Entry, response: Response) -> None:
        if not self._call.finished:
            self._unwritten.append((entry, response))
            if not self._is_writing:
                self._write_queued()

    def _write_queued(self) -> None:
        """Write responses until none is left, or one must wait. Whatever it waits for goes on."""
        self._is_writing = True
        while self._unwritten:
            if self._call.is_behind:
                self._call.when_sent(self._write_queued)
                return
            entry, response = self._unwritten.popleft()
            try:
                self._write(entry, response, *self._encode(entry, response))
            except offload.LargeWork:
                self._tasks.spawn(self._write_large(entry, response))
                return
        self._is_writing = False

    async def _write_large(self, entry: _Entry, response: Response) -> None:
        self._write(entry, response, *await offload.in_thread(self._encode, entry, response))
        self._write_queued()

    def _encode(
        self, entry: _Entry, response: Response
    ) -> tuple[list[Buffer], RequestError | None]:
        if entry.model is None:
            return [], response.error
        typed = self._plane.settings.grpc_typed_replies
        encode = entry.format.encode_typed if typed else entry.format.encode
        try:
            return encode(entry.model, entry.id, response), response.error
        except offload.LargeWork:
            raise
        except Exception as error:
            return [], for_client(error)

    def _write(
        self, entry: _Entry, response: Response, body: list[Buffer], error: RequestError | None
    ) -> None:
        if error is not None and self._ends_on_error:
            self._call.fail(error)
            self._end()
            return
        model = entry.model
        if entry.wants_bare_end or not (model and model.decoupled and response.is_bare_end):
            self._call.send(_stream_response(body, entry.id, error, response.final))
        if response.final:
            self._unfinished.discard(entry)
            self._in_sequences -= entry.is_in_sequence
            self._release(entry.held_bytes)
            if self._is_paused and not self._is_full():
                self._is_paused = False
                self._call.resume_reading()
            self._finish_if_done()
        elif entry.request is not None:
            entry.request.acknowledge()

    def _release(self, nbytes: int) -> None:
        self._held_bytes -= nbytes
        self._call.count_unsent(-nbytes)

    # Ending.

    def input_ended(self) -> None:
        self._outcome = (Status.OK, "")
        self._finish_if_done()

    def stop_reading(self) -> None:
        """Take no more requests. The stream then ends with its last response."""
        self._call.stop_reading()
        self._outcome = self._outcome or (Status.UNAVAILABLE, "the server is stopping")
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._outcome is not None and not self._unfinished:
            self._call.finish(*self._outcome)
            self._end()

    def _end(self) -> None:
        self._on_end(self)
        self._tasks.cancel_now()
        self._unwritten.clear()
        self._release(self._held_bytes)
        unfinished, self._unfinished = self._unfinished, set()
        for entry in unfinished:
            if entry.request is not None:
                entry.request.cancel()


def _size(tensor: Tensor) -> int:
    """A tensor's size in bytes. That of many strings is estimated from a sample."""
    if not tensor.dtype.hasobject:
        return tensor.nbytes
    if isinstance(tensor, np.ndarray) and tensor.size > offload.MANY_VALUES:
        step = tensor.size // offload.MANY_VALUES
        return step * byte_size(tensor.flat[::step])
    return byte_size(tensor)


def _stream_response(
    body: list[Buffer], id: str, error: RequestError | None, final: bool
) -> list[Buffer]:
    """The parts of a serialized `ModelStreamInferResponse`."""
    cause = b""
    if error is not None:
        message = str(error) or "the model gave an error"
        cause = pb.ModelStreamInferResponse(error_message=message).SerializeToString()
        body.append(pb.ModelInferResponse(id=id).SerializeToString())
    body.append(_FINALITY[final])
    return [cause, grpc_wire.field_start(grpc_wire.INFER_RESPONSE, sum(map(len, body))), *body]
