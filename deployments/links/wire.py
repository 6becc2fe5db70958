"""The messages that pass between a caller and a replica, and their encoding."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Parameters, Request, Response, Timing
from serve_app.core.tensors import (
    DATATYPES,
    DTYPES,
    HUGE_TENSOR_BYTES,
    LARGE_TENSOR_BYTES,
    Buffer,
    Reference,
    Stored,
    Tensor,
    from_buffer,
    to_buffer,
)

_SMALL_BYTES = 4096
_MANY_STRINGS = 10_000  # About what a loop splits and joins in the time that the store takes.

Attachment: TypeAlias = Buffer | Reference
"""A large tensor's bytes, which travel beside a frame and are not copied into it."""

# Name, datatype, shape and data. In place of its data, a large tensor has its size and its index
# among the frame's attachments. The data is decoded as a bytearray so that models can write to it.
_Packed: TypeAlias = tuple[str, str, tuple[int, ...], bytearray | tuple[int, int]]


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Submit(_Message, tag=0):
    call: int
    inputs: list[_Packed]
    outputs: tuple[str, ...]
    id: str
    parameters: Parameters
    input_parameters: dict[str, Parameters] | None
    correlation_id: int | str
    flags: int
    priority: int
    timeout_us: int
    callers: tuple[str, ...]
    root_request_id: int
    trace: str


class Cancel(_Message, tag=1):
    call: int


class Reply(_Message, tag=2):
    call: int
    outputs: list[_Packed]
    error: tuple[Code, str] | None
    parameters: Parameters | None
    final: bool
    timing: Timing | None


class Draining(_Message, tag=3):
    """The replica is stopping: send it no more, and close the channel after the last reply."""


class Close(_Message, tag=4):
    """The last message on a channel."""


class Acknowledge(_Message, tag=5):
    call: int


class Probe(_Message, tag=6):
    """Asks whether the model says that it is ready. The reply is an error if not."""

    call: int


class RpcMessage(_Message, tag=7):
    """A remote call or, with no method, the answer to one."""

    call: int
    method: str
    data: bytes


Message: TypeAlias = Submit | Cancel | Acknowledge | Probe | Reply | Draining | Close | RpcMessage

_encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(tuple[int, list[Message]]).decode


class Frame:
    """The messages that wait to be sent together."""

    __slots__ = ("attachments", "messages", "nbytes", "needs_store")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.attachments: list[Attachment] = []
        self.nbytes = 0
        self.needs_store = False
        """False if its attachments are all buffers that a socket may take."""

    def encode(self, number: int) -> bytes:
        return _encode((number, self.messages))

    def add_request(self, call: int, request: Request) -> None:
        self.messages.append(
            Submit(
                call,
                self._pack(request.inputs),
                request.outputs,
                request.id,
                request.parameters,
                request.input_parameters,
                request.correlation_id,
                request.flags,
                request.priority,
                request.timeout_us,
                request.callers,
                request.root_request_id,
                request.trace,
            )
        )

    def add_response(self, call: int, response: Response) -> None:
        error = (response.error.code, str(response.error)) if response.error else None
        outputs = self._pack(response.outputs)
        reply = Reply(call, outputs, error, response.parameters, response.final, response.timing)
        self.messages.append(reply)

    def _pack(self, tensors: dict[str, Tensor]) -> list[_Packed]:
        packed = []
        for name, tensor in tensors.items():
            data: Any
            dtype, size = tensor.dtype, tensor.nbytes
            if isinstance(tensor, Stored):
                data = (size, len(self.attachments))
                self.attachments.append(tensor.reference)
                self.needs_store = True
            elif size < _SMALL_BYTES and not dtype.hasobject:
                data = tensor.tobytes()
                self.nbytes += size
            else:
                data = to_buffer(tensor)
                self.nbytes += len(data)
                if len(data) >= LARGE_TENSOR_BYTES:
                    # An ensemble passes on a stored tensor without reading its strings.
                    many_strings = dtype.hasobject and tensor.size >= _MANY_STRINGS
                    self.needs_store |= many_strings or len(data) >= HUGE_TENSOR_BYTES
                    self.attachments.append(data)
                    data = (len(data), len(self.attachments) - 1)
            packed.append((name, DATATYPES[dtype], tensor.shape, data))
        return packed


def read_request(message: Submit, attachments: Sequence[Attachment]) -> Request:
    return Request(
        _unpack(message.inputs, attachments),
        message.outputs,
        message.id,
        message.parameters,
        message.input_parameters,
        message.correlation_id,
        message.flags,
        message.priority,
        message.timeout_us,
        message.callers,
        message.root_request_id,
        message.trace,
    )


def read_response(message: Reply, attachments: Sequence[Attachment], lease: object) -> Response:
    error = RequestError(message.error[1], message.error[0]) if message.error else None
    outputs = _unpack(message.outputs, attachments, lease)
    return Response(outputs, error, message.parameters, message.final, message.timing)


def _unpack(
    packed: list[_Packed], attachments: Sequence[Attachment], lease: object = None
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, datatype, shape, data in packed:
        if isinstance(data, tuple):
            dtype, attached = DTYPES[datatype], attachments[data[1]]
            if isinstance(attached, Buffer):
                tensors[name] = from_buffer(name, dtype, shape, attached)
            else:
                tensors[name] = Stored(dtype, shape, data[0], attached, lease)
        elif datatype == "BYTES":
            tensors[name] = from_buffer(name, DTYPES[datatype], shape, data)
        else:
            tensors[name] = np.ndarray(shape, DTYPES[datatype], data)
    return tensors
