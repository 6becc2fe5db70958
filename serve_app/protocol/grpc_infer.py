"""Inference over gRPC: raw and typed contents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from serve_app.data_plane import Model
from serve_app.errors import RequestError
from serve_app.messages import Parameters, Request, Response
from serve_app.protocol import amd, parameters, shared_tensors, values
from serve_app.protocol.classification import classify
from serve_app.shared_memory.region import Place
from serve_app.shared_memory.registry import Registry
from serve_app.signature import Signature
from serve_app.tensors import DATATYPES, Array, DType, from_buffer, to_buffer

InferRequest: TypeAlias = service_pb2.ModelInferRequest
InferResponse: TypeAlias = service_pb2.ModelInferResponse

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


@dataclass(slots=True, eq=False)
class ReplyForm:
    """The outputs that a client wants classified, or in shared memory."""

    classes: dict[str, int]
    places: dict[str, Place]
    counts_bytes: bool = False
    """A string's shape is its length, as it was in the request."""


PLAIN = ReplyForm({}, {})


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a valid {message_type.__name__}") from None


def decode(
    signature: Signature, message: InferRequest, registry: Registry
) -> tuple[Request, ReplyForm]:
    request = Request({}, id=message.id)
    inputs, raw = message.inputs, message.raw_input_contents
    if raw and len(raw) != len(inputs):
        _check_raw_count(message)
    index = 0
    for given in inputs:
        name, shape = given.name, given.shape[:]
        dtype = signature.check_input(name, given.datatype, shape)
        if name in request.inputs:
            raise RequestError(f"input {name!r} is given twice")
        if given.parameters:
            options = _read_parameters(given.parameters)
            if shared := shared_tensors.REGION in options:
                _check_raw_count(message)
                if given.contents.ListFields():
                    raise RequestError(f"input {name!r} is in shared memory, and has contents too")
                request.inputs[name] = shared_tensors.read_input(
                    registry, name, dtype, shape, options
                )
            if options:
                parameters.apply_to_input(request, name, options)
            if shared:
                continue
        if not raw:
            request.inputs[name] = _from_contents(name, dtype, shape, given.contents)
        elif given.HasField("contents") and given.contents.ListFields():
            raise RequestError(f"input {name!r} has both contents and raw_input_contents")
        else:
            request.inputs[name] = from_buffer(name, dtype, shape, raw[index])
            index += 1
    if message.parameters:
        given = _read_parameters(message.parameters)
        given.pop(_BARE_END, None)
        parameters.apply_to_request(request, given)
    form = PLAIN
    if message.outputs:
        request.outputs = tuple({output.name: None for output in message.outputs})
        for output in message.outputs:
            if output.parameters:
                given = _read_parameters(output.parameters)
                form = ReplyForm({}, {}) if form is PLAIN else form
                if shared_tensors.REGION in given:
                    place = shared_tensors.output_place(registry, output.name, given)
                    form.places[output.name] = place
                form.classes[output.name] = parameters.classes_wanted(given)
    return request, form


def decode_mended(
    signature: Signature, message: InferRequest, registry: Registry
) -> tuple[Request, ReplyForm]:
    """A second try, for a request from AMD's client that `decode` refused."""
    counted = amd.mend_message(signature, message)
    request, form = decode(signature, message, registry)
    return request, replace(form, counts_bytes=counted)


def _check_raw_count(message: InferRequest) -> None:
    """An input in shared memory has no entry."""
    if count := len(message.raw_input_contents):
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
    return values.from_values(name, dtype, shape, getattr(contents, expected)[:])


def _read_parameters(given: Any) -> dict[str, Any]:
    choices = {name: value.WhichOneof("parameter_choice") for name, value in given.items()}
    return {name: choice and getattr(given[name], choice) for name, choice in choices.items()}


def wants_bare_end(message: InferRequest) -> bool:
    """Whether the client asked to be told when a decoupled model has no more to send."""
    return _BARE_END in message.parameters and bool(message.parameters[_BARE_END].bool_param)


def encode(
    reply: InferResponse, model: Model, request_id: str, form: ReplyForm, response: Response
) -> None:
    reply.model_name, reply.model_version, reply.id = model.name, model.version, request_id
    for name, array in cast("dict[str, Array]", response.outputs).items():
        if form.classes and (count := form.classes.get(name)):
            array = classify(model, name, array, count)
        reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        data = to_buffer(array)
        if form.places and name in form.places:
            form.places[name].write(name, data)
            data = b""  # Unlike inputs, every output has an entry.
        reply.raw_output_contents.append(bytes(data))
    if response.parameters:
        _write_parameters(reply.parameters, response.parameters)


def encode_typed(
    reply: InferResponse, model: Model, request_id: str, form: ReplyForm, response: Response
) -> None:
    """As `encode`, with the values in each output's `contents`."""
    reply.model_name, reply.model_version, reply.id = model.name, model.version, request_id
    for name, array in cast("dict[str, Array]", response.outputs).items():
        if count := form.classes.get(name):
            array = classify(model, name, array, count)
        datatype = DATATYPES[array.dtype]
        shape = amd.counted_shape(array) if form.counts_bytes else array.shape
        output = reply.outputs.add(name=name, datatype=datatype, shape=shape)
        if name in form.places:
            form.places[name].write(name, to_buffer(array))
        else:
            getattr(output.contents, _CONTENTS[datatype]).extend(array.ravel().tolist())
    _write_parameters(reply.parameters, response.parameters or {})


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
