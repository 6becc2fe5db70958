"""Inference over gRPC: raw and typed contents."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import msgspec
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from serve_app.config.signature import Signature
from serve_app.core import offload, parameters, values
from serve_app.core.errors import RequestError
from serve_app.core.messages import Parameters, Request, Response
from serve_app.core.tensors import BYTES, DATATYPES, Array, Buffer, DType, from_buffer, to_buffer
from serve_app.protocol import grpc_wire, large_protobuf, shared_tensors
from serve_app.protocol.classification import classify
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry

InferRequest: TypeAlias = service_pb2.ModelInferRequest

_LARGE_BYTES = 64 * 1024
_BARE_END = "triton_enable_empty_final_response"
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    **dict.fromkeys(("FP16", "BF16", "FP32"), "fp32_contents"),
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class ResponseFormat(msgspec.Struct, frozen=True):
    """The outputs that a client wants classified, or in shared memory."""

    classes: dict[str, int]
    shared_memory: dict[str, shared_tensors.SharedOutput]

    def encode(self, model: ServedModel, request_id: str, response: Response) -> list[Buffer]:
        """The parts of a serialized `ModelInferResponse`."""
        parts: list[Buffer] = [_names(model.name, model.version)]
        if request_id or response.parameters:
            reply = service_pb2.ModelInferResponse(id=request_id)
            _write_parameters(reply.parameters, response.parameters or {})
            parts.append(reply.SerializeToString())
        for name, array in cast("dict[str, Array]", response.outputs).items():
            if self.classes and (count := self.classes.get(name)):
                array = classify(model, name, array, count)
            if array.size > offload.MANY_VALUES and array.dtype.hasobject:
                offload.leave_loop()
            if self.shared_memory and name in self.shared_memory:
                shared_tensors.write_output(self.shared_memory[name], name, array)
                data: Buffer = b""  # Unlike inputs, every output has an entry.
            else:
                data = to_buffer(array)
            parts += _output(name, array.dtype, array.shape, len(data)), data
        return parts

    def encode_typed(self, model: ServedModel, request_id: str, response: Response) -> list[Buffer]:
        """A serialized `ModelInferResponse` with the values in each output's typed `contents`."""
        parts: list[Buffer] = []
        reply = service_pb2.ModelInferResponse()
        reply.model_name, reply.model_version, reply.id = model.name, model.version, request_id
        for name, array in cast("dict[str, Array]", response.outputs).items():
            if count := self.classes.get(name):
                array = classify(model, name, array, count)
            datatype = DATATYPES[array.dtype]
            if array.size > offload.MANY_VALUES:
                offload.leave_loop()
                if name not in self.shared_memory:
                    parts += reply.SerializeToString(), *_large_typed_output(name, array)
                    reply.Clear()
                    continue
            output = reply.outputs.add(name=name, datatype=datatype, shape=array.shape)
            if name in self.shared_memory:
                shared_tensors.write_output(self.shared_memory[name], name, array)
            else:
                getattr(output.contents, _CONTENTS[datatype]).extend(array.ravel().tolist())
        _write_parameters(reply.parameters, response.parameters or {})
        return [*parts, reply.SerializeToString()]


PLAIN = ResponseFormat({}, {})


def parse(message_type: Any, data: Buffer) -> Any:
    try:
        if len(data) <= offload.LARGE_BYTES:
            return message_type.FromString(data)
        offload.leave_loop()
        message = message_type()
        large_protobuf.merge(message, memoryview(data))
        return message
    except DecodeError:
        raise RequestError(f"the message is not a valid {message_type.__name__}") from None


def parse_request(data: Buffer) -> tuple[InferRequest, Sequence[Buffer]]:
    """A `ModelInferRequest`, and separately its `raw_input_contents`."""
    raw = None
    if len(data) >= _LARGE_BYTES:
        data, raw = grpc_wire.without_raw_inputs(data)
    message = parse(service_pb2.ModelInferRequest, data)
    return message, message.raw_input_contents[:] if raw is None else raw


def decode(
    signature: Signature, message: InferRequest, raw: Sequence[Buffer], registry: RegionRegistry
) -> tuple[Request, ResponseFormat]:
    request = Request({}, (), message.id)
    inputs = message.inputs[:]
    if raw and len(raw) != len(inputs):
        _check_raw_count(message, len(raw))
    index = 0
    for given in inputs:
        name, shape = given.name, given.shape[:]
        dtype = signature.check_input(name, given.datatype, shape)
        if name in request.inputs:
            raise RequestError(f"input {name!r} is given twice")
        if given.parameters:
            options = read_parameters(given.parameters)
            if shared := shared_tensors.REGION in options:
                _check_raw_count(message, len(raw))
                if given.contents.ListFields():
                    raise RequestError(f"input {name!r} is in shared memory, and has contents too")
                shared_tensors.add_input(registry, request, name, dtype, shape, options)
            if options:
                parameters.apply_to_input(request, name, options)
            if shared:
                continue
        if not raw:
            request.inputs[name] = _from_contents(name, dtype, shape, given.contents)
        elif given.HasField("contents") and given.contents.ListFields():
            raise RequestError(f"input {name!r} has both contents and raw_input_contents")
        else:
            if dtype is BYTES and math.prod(shape) > offload.MANY_VALUES:
                offload.leave_loop()
            request.inputs[name] = from_buffer(name, dtype, shape, raw[index])
            index += 1
    if message.parameters:
        given = read_parameters(message.parameters)
        given.pop(_BARE_END, None)
        parameters.apply_to_request(request, given)
    format = PLAIN
    if outputs := message.outputs[:]:
        request.outputs = tuple({output.name: None for output in outputs})
        for output in outputs:
            if output.parameters:
                given = read_parameters(output.parameters)
                format = ResponseFormat({}, {}) if format is PLAIN else format
                if shared_tensors.REGION in given:
                    place = shared_tensors.add_output(registry, request, output.name, given)
                    format.shared_memory[output.name] = place
                format.classes[output.name] = parameters.classes_wanted(given)
    return request, format


def decode_for(
    message: InferRequest, raw: Sequence[Buffer], registry: RegionRegistry, model: ServedModel
) -> tuple[tuple[Request], ResponseFormat]:
    request, format = decode(model.signature, message, raw, registry)
    if request.cuda_outputs is not None:
        shared_tensors.route_cuda_tensors(registry, request, model)
    return (request,), format


def _check_raw_count(message: InferRequest, count: int) -> None:
    """`raw_input_contents` has one entry for each input that is not in shared memory."""
    if count:
        inline = sum(shared_tensors.REGION not in each.parameters for each in message.inputs)
        if count != inline:
            raise RequestError(f"there are {count} raw_input_contents for {inline} inputs")


def _from_contents(name: str, dtype: DType, shape: Sequence[int], contents: Any) -> Array:
    expected = _CONTENTS[DATATYPES[dtype]]
    for field, _ in contents.ListFields():
        if field.name != expected:
            raise RequestError(
                f"input {name!r} is {DATATYPES[dtype]}, "
                f"so its values belong in {expected}, not in {field.name}"
            )
    given = getattr(contents, expected)
    if len(given) <= offload.MANY_VALUES:
        return values.from_values(name, dtype, shape, given[:])
    offload.leave_loop()
    return values.from_chunks(name, dtype, shape, lambda: offload.chunks(given))


def read_parameters(given: Any) -> dict[str, Any]:
    """A map of protobuf parameters as Python values. One with no value set gives None."""
    kinds = {name: value.WhichOneof("parameter_choice") for name, value in given.items()}
    return {name: getattr(given[name], kind) if kind else None for name, kind in kinds.items()}


def wants_bare_end(message: InferRequest) -> bool:
    """Whether the client asked to be told when a decoupled model has no more to send."""
    return _BARE_END in message.parameters and bool(message.parameters[_BARE_END].bool_param)


@functools.lru_cache(maxsize=1024)
def _names(name: str, version: str) -> bytes:
    reply = service_pb2.ModelInferResponse(model_name=name, model_version=version)
    return bytes(reply.SerializeToString())


@functools.lru_cache(maxsize=4096)
def _output(name: str, dtype: DType, shape: tuple[int, ...], size: int) -> bytes:
    """An output's entry in `outputs`, and the start of its entry in `raw_output_contents`."""
    reply = service_pb2.ModelInferResponse()
    reply.outputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    return bytes(reply.SerializeToString() + grpc_wire.field_start(grpc_wire.RAW_OUTPUT, size))


def _large_typed_output(name: str, array: Array) -> list[bytes]:
    """An entry in `outputs`, in parts. Protobuf joins the chunks of a repeated field."""
    datatype = DATATYPES[array.dtype]
    contents = []
    for chunk in offload.chunks(array.ravel()):
        message = service_pb2.InferTensorContents(**{_CONTENTS[datatype]: chunk.tolist()})
        contents.append(message.SerializeToString())
    size = sum(map(len, contents))
    output = service_pb2.ModelInferResponse.InferOutputTensor(
        name=name, datatype=datatype, shape=array.shape
    )
    head = output.SerializeToString() + grpc_wire.field_start(grpc_wire.CONTENTS, size)
    return [grpc_wire.field_start(grpc_wire.OUTPUT, len(head) + size), head, *contents]


def _write_parameters(target: Any, given: Parameters) -> None:
    for name, value in given.items():
        if isinstance(value, bool):
            target[name].bool_param = value
        elif isinstance(value, int):
            setattr(target[name], "int64_param" if value < 2**63 else "uint64_param", value)
        elif isinstance(value, float):
            target[name].double_param = value
        else:
            target[name].string_param = value
