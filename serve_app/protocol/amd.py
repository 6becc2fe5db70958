"""What AMD Inference Server's client sends that KServe v2 does not have."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

import msgspec

from serve_app.config.signature import Signature, fits
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.log import logger
from serve_app.core.protobuf import declare
from serve_app.core.tensors import Array, Buffer
from serve_app.protocol import json_text
from serve_app.routing.data_plane import DataPlane

HTTP_AGENT = b"DrogonClient"
GRPC_AGENT = b"grpc-c++/"

MESSAGES = declare(
    Empty={},
    ModelListResponse={"models": (1, "string[]")},
    ModelLoadRequest={"name": (1, "string"), "version": (2, "string"), "parameters": (3, "Key[]")},
    ModelUnloadRequest={"name": (1, "string"), "version": (2, "string")},
    Key={"key": (1, "string")},
)

_CHOOSE_CODE = ("model", "worker")


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: msgspec.Raw
    parameters: Any = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    outputs: Any = None
    id: Any = None
    parameters: Any = None


_decode_body = json_text.Decoder(_Body).decode
_decode_strings = json_text.Decoder(list[str]).decode
_decode_parameters = json_text.Decoder(dict[str, Any]).decode


def model_list(plane: DataPlane) -> list[str]:
    return list(dict.fromkeys(model.name for model in plane.models))


def refuse_worker() -> NoReturn:
    raise RequestError(
        "Manta has no workers, and loads no path that is sent over the network: "
        "put the model in a repository, and use modelLoad and modelUnload",
        Code.UNSUPPORTED,
    )


def check_load(model: str, parameters: Iterable[str]) -> None:
    """A load's parameters tune a worker, or choose what it runs."""
    names = sorted(parameters)
    for name in _CHOOSE_CODE:
        if name in names:
            cause = "Manta loads only what the repository holds, and no path sent over the network"
            raise RequestError(f"parameter {name!r}: {cause}", Code.UNSUPPORTED)
    if names:
        logger.warning("the load of %s: %s have no effect in Manta", quote(model), quote(names))


def check_http_load(model: str, body: Buffer) -> None:
    """Its parameters are the body's own keys."""
    given = _decode_parameters(body) if len(body) else {}
    check_load(model, given.keys() - {"parameters"})


def mend_json(signature: Signature, body: Buffer) -> tuple[bytes, bool]:
    """The request as KServe v2 would have it, and whether a shape counted a string's bytes."""
    parsed, counted = _decode_body(body), False
    for given in parsed.inputs:
        if given.datatype == "BYTES":
            texts = _decode_strings(bytes(given.data))
            if len(texts) == 1 and given.shape == [len(texts[0].encode())]:
                given.shape, counted = [1], True
        given.name, given.shape = _as_taken(signature, given.name, given.shape)
    return json_text.encode(parsed), counted


def mend_message(signature: Signature, message: Any) -> bool:
    """The same, in place."""
    counted = False
    for given in message.inputs:
        shape, texts = given.shape[:], given.contents.bytes_contents
        # The client reads on to the next NUL, which may lie past the string's end.
        if len(texts) == len(shape) == 1 and 0 <= shape[0] <= len(texts[0]):
            texts[0], shape, counted = texts[0][: shape[0]], [1], True
        given.name, given.shape[:] = _as_taken(signature, given.name, shape)
    return counted


def _as_taken(signature: Signature, name: str, shape: list[int]) -> tuple[str, list[int]]:
    """That server reads no name on a model's only input, and takes one sample's values flat."""
    if len(signature.inputs) == 1:
        (name,) = signature.inputs
    spec = signature.inputs.get(name)
    if spec is None or fits(shape, spec.shape) or not 0 < len(shape) <= 32 or min(shape) < 0:
        return name, shape
    if fits([1, *shape], spec.shape):
        return name, [1, *shape]
    if -1 not in spec.dims and math.prod(shape) == math.prod(spec.dims):
        return name, [abs(size) for size in spec.shape]
    return name, shape


def counted_shape(array: Array) -> tuple[int, ...]:
    """The client reads as many bytes of a string as the shape holds."""
    return (len(array.item()),) if array.dtype.hasobject and array.size == 1 else array.shape
