"""The adapter for AMD Inference Server's client, whose dialect is not quite KServe v2.

It has routes and methods of its own. It is loose about inputs' names and shapes, and gives a string
the shape of its length in bytes. So a request of its that KServe's rules refuse is translated and
decoded again, and the answer is given in kind. The two front ends know nothing of this.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import msgspec
import rapidjson
from tritonclient.grpc import service_pb2

from serve_app.config.access_rules import Category
from serve_app.config.signature import Signature, fits
from serve_app.core import offload
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.log import logger
from serve_app.core.long_array import LongArray, long_array
from serve_app.core.messages import Request, Response
from serve_app.core.protobuf import declare
from serve_app.core.tensors import Buffer
from serve_app.frontends.grpc.api import GrpcApi, Table
from serve_app.frontends.grpc.call import Call
from serve_app.frontends.http.api import GET, POST, HttpApi, UrlTable
from serve_app.frontends.http.exchange import Exchange
from serve_app.frontends.keys import Key
from serve_app.protocol import grpc_infer, http_infer, json_text, repository
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel

_HTTP_AGENT, _GRPC_AGENT = b"DrogonClient", b"grpc-c++/"
_MESSAGES = declare(
    Empty={},
    ModelListResponse={"models": (1, "string[]")},
    ModelLoadRequest={"name": (1, "string"), "version": (2, "string"), "parameters": (3, "Key[]")},
    ModelUnloadRequest={"name": (1, "string"), "version": (2, "string")},
    Key={"key": (1, "string")},
)
_Empty = _MESSAGES["Empty"]


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any]
    parameters: Any = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    outputs: Any = None
    id: Any = None
    parameters: Any = None


_decode_body = json_text.Decoder(_Body, http_infer.TYPED_LISTS).decode
_decode_object = json_text.Decoder(dict[str, Any], http_infer.TYPED_LISTS).decode


class AmdHttpApi(HttpApi):
    def _table(self) -> UrlTable:
        table = super()._table()
        routes = table[Category.MODEL_REPOSITORY]
        self._kserve_load = routes["/v2/repository/models/{model}/load"][1]
        routes["/v2/repository/models/{model}/load"] = (POST, self._load)
        routes["/v2/models"] = (GET, self._list)
        routes["/v2/workers/{model}/load"] = (POST, _refuse_worker)
        routes["/v2/workers/{model}/unload"] = (POST, _refuse_worker)
        return table

    def _list(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json({"models": _model_names(self._plane, exchange.key)})

    def _load(self, exchange: Exchange, name: str, version: str) -> None:
        async def check_and_load() -> None:
            given = await offload.run(_decode_object, exchange.body)
            _check_load(name, given.keys() - {"parameters"})  # Its own are the body's keys.
            self._kserve_load(exchange, name, version)

        if exchange.header(b"user-agent") == _HTTP_AGENT and len(exchange.body) and not version:
            exchange.in_background(check_and_load())
        else:
            self._kserve_load(exchange, name, version)

    def _decode(
        self, exchange: Exchange, model: ServedModel
    ) -> tuple[Sequence[Request], http_infer.ResponseFormat]:
        try:
            return super()._decode(exchange, model)
        except RequestError:
            is_binary = exchange.header(http_infer.HEADER_LENGTH)
            if is_binary or exchange.header(b"user-agent") != _HTTP_AGENT:
                raise
        body, counts_bytes = translate_json(model.signature, exchange.body)
        requests, format = super()._decode(msgspec.structs.replace(exchange, body=body), model)
        return requests, _HttpFormat(*msgspec.structs.astuple(format)) if counts_bytes else format


class _HttpFormat(http_infer.ResponseFormat):
    """Gives a lone string the shape of its length, since the client reads that many bytes."""

    def encode(self, model: ServedModel, request_id: str, response: Response) -> list[Buffer]:
        text, *binary = super().encode(model, request_id, response)
        reply = _decode_object(text)
        for output in reply["outputs"]:
            if (lone := _lone_string(output.get("data", []))) is not None:
                output["shape"] = [len(lone.encode())]
        return [rapidjson.dumps(reply, ensure_ascii=False, default=_as_text).encode(), *binary]


def _as_text(array: LongArray) -> Any:
    return rapidjson.RawJSON(str(array.text, "utf-8"))


def _lone_string(data: list[Any]) -> str | None:
    if (long := long_array(data)) and long.count == 1:
        (data,) = long.chunks()
    return data[0] if len(data) == 1 and isinstance(data[0], str) else None


class AmdGrpcApi(GrpcApi):
    def _table(self) -> Table:
        table = super()._table()
        table[Category.METADATA]["HasHardware"] = self._unary(_Empty, self._has_hardware)
        table[Category.MODEL_REPOSITORY] |= {
            "ModelList": self._unary(_Empty, self._list),
            "ModelLoad": self._unary(_MESSAGES["ModelLoadRequest"], self._load_model),
            "ModelUnload": self._unary(_MESSAGES["ModelUnloadRequest"], self._unload_model),
            "WorkerLoad": self._unary(_Empty, _refuse_worker),
            "WorkerUnload": self._unary(_Empty, _refuse_worker),
        }
        return table

    async def _has_hardware(self, key: Key, message: Any) -> Any:
        """The client asks about FPGA kernels. An empty reply says no."""
        return _Empty()

    async def _list(self, key: Key, message: Any) -> Any:
        return _MESSAGES["ModelListResponse"](models=_model_names(self._plane, key))

    async def _load_model(self, key: Key, message: Any) -> Any:
        key.require_admin()
        key.check_model(message.name)
        repository.refuse_version(message.version)
        _check_load(message.name, (entry.key for entry in message.parameters))
        await self._plane.control.load(message.name, None)
        return _Empty()

    async def _unload_model(self, key: Key, message: Any) -> Any:
        key.require_admin()
        key.check_model(message.name)
        repository.refuse_version(message.version)
        await self._plane.control.unload(message.name, False)
        return _Empty()

    def _decode(
        self, call: Call, message: Any, raw: Sequence[Buffer], model: ServedModel
    ) -> tuple[Sequence[Request], grpc_infer.ResponseFormat]:
        try:
            return super()._decode(call, message, raw, model)
        except RequestError:
            from_amd = (call.header(b"user-agent") or b"").startswith(_GRPC_AGENT)
            if raw or not (from_amd and self._plane.settings.grpc_typed_replies):
                raise
        if message.ByteSize() > offload.MANY_VALUES:
            offload.leave_loop()  # Now, since a message can be translated only once.
        counts_bytes = translate_message(model.signature, message)
        requests, format = super()._decode(call, message, raw, model)
        return requests, _GrpcFormat(*msgspec.structs.astuple(format)) if counts_bytes else format


class _GrpcFormat(grpc_infer.ResponseFormat, frozen=True):
    """Gives a lone string the shape of its length, since the client reads that many bytes."""

    def encode_typed(self, model: ServedModel, request_id: str, response: Response) -> list[Buffer]:
        data = b"".join(super().encode_typed(model, request_id, response))
        reply = service_pb2.ModelInferResponse.FromString(data)
        for output in reply.outputs:
            if len(texts := output.contents.bytes_contents) == 1:
                output.shape[:] = [len(texts[0])]
        return [reply.SerializeToString()]


def _model_names(plane: DataPlane, key: Key) -> list[str]:
    return list(dict.fromkeys(model.name for model in plane.models if key.sees(model.name)))


def _refuse_worker(*_: object) -> NoReturn:
    cause = "Manta has no workers, and loads no path that is sent over the network"
    hint = "put the model in a repository, and use modelLoad and modelUnload"
    raise RequestError(f"{cause}: {hint}", Code.UNSUPPORTED)


def _check_load(model: str, parameters: Iterable[str]) -> None:
    """Refuse a load's parameters that choose what to run, and warn of those that tune a worker."""
    names = sorted(parameters)
    for name in ("model", "worker"):
        if name in names:
            cause = "Manta loads only what the repository holds, and no path sent over the network"
            raise RequestError(f"parameter {name!r}: {cause}", Code.UNSUPPORTED)
    if names:
        logger.warning("the load of %s: %s have no effect in Manta", quote(model), quote(names))


def translate_json(signature: Signature, text: Buffer) -> tuple[bytes, bool]:
    """A request as KServe v2 would have it, and whether a shape counted a string's bytes."""
    body, counts_bytes = _decode_body(text), False
    for given in body.inputs:
        if given.datatype == "BYTES":
            lone = _lone_string(given.data)
            if lone is not None and given.shape == [len(lone.encode())]:
                given.shape, counts_bytes = [1], True
        given.name, given.shape = _translate_input(signature, given.name, given.shape)
    return json_text.encode(body), counts_bytes


def translate_message(signature: Signature, message: Any) -> bool:
    """Rewrite a gRPC request in place. Gives whether a shape counted a string's bytes."""
    counts_bytes = False
    for given in message.inputs:
        shape, texts = given.shape[:], given.contents.bytes_contents
        # The client reads on to the next NUL, which may lie past the string's end.
        if len(texts) == len(shape) == 1 and 0 <= shape[0] <= len(texts[0]):
            texts[0] = texts[0][: shape[0]]
            shape, counts_bytes = [1], True
        given.name, given.shape[:] = _translate_input(signature, given.name, shape)
    return counts_bytes


def _translate_input(signature: Signature, name: str, shape: list[int]) -> tuple[str, list[int]]:
    """AMD's server ignores the name of a model's only input, and takes one sample flat."""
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
