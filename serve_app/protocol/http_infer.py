"""Inference over HTTP: JSON, the binary tensor extension, and raw binary requests."""

import math
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from serve_app.config.signature import Signature
from serve_app.core import offload, parameters
from serve_app.core.errors import RequestError, quote
from serve_app.core.messages import Parameters, Request, Response
from serve_app.core.tensors import (
    BYTES,
    DATATYPES,
    Array,
    Buffer,
    DType,
    Tensor,
    from_buffer,
    strings,
    to_buffer,
)
from serve_app.protocol import json_text, shared_tensors
from serve_app.protocol.classification import classify
from serve_app.protocol.json_tensors import json_values, splice
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry

HEADER_LENGTH = b"inference-header-content-length"
TYPED_LISTS = ("inputs", "outputs", "shape")


class _Input(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None
    model_name: Any = None
    """Ignored. KServe's client sends it, and an unknown key would take the slower way."""


_decode_body = json_text.Decoder(_Body, TYPED_LISTS).decode


class _ReplyOutput(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    datatype: str
    shape: Sequence[int]
    data: Any = None
    parameters: dict[str, int] | None = None


class _Reply(msgspec.Struct, gc=False, omit_defaults=True):
    id: str = ""
    model_name: str = ""
    model_version: str = ""
    parameters: Parameters | None = None
    outputs: list[_ReplyOutput] | None = None


class ResponseFormat(msgspec.Struct):
    """How a client wants its outputs. The model never sees this."""

    binary_by_default: bool = False
    binary: dict[str, bool] = msgspec.field(default_factory=dict)
    classes: dict[str, int] = msgspec.field(default_factory=dict)
    shared_memory: dict[str, shared_tensors.SharedOutput] | None = None

    def encode(self, model: ServedModel, request_id: str, response: Response) -> list[Buffer]:
        """The reply's JSON, then the data of each binary output."""
        parts: list[Buffer] = [b""]
        outputs = []
        large: list[list[bytes]] = []
        for name, array in cast("dict[str, Array]", response.outputs).items():
            if self.classes and (count := self.classes.get(name)):
                array = classify(model, name, array, count)
            if array.size > offload.MANY_VALUES and array.dtype.hasobject:
                offload.leave_loop()
            output = _ReplyOutput(name, DATATYPES[array.dtype], array.shape)
            if self.shared_memory and name in self.shared_memory:
                shared_tensors.write_output(self.shared_memory[name], name, array)
            elif self.binary.get(name, self.binary_by_default):
                parts.append(to_buffer(array))
                output.parameters = {"binary_data_size": len(parts[-1])}
            else:
                output.data = json_values(name, array, large)
            outputs.append(output)
        reply = _Reply(request_id, model.name, model.version, response.parameters or None, outputs)
        text = json_text.encode(reply)
        parts[0] = splice(text, large) if large else text
        return parts


_PLAIN = ResponseFormat()


def decode(
    signature: Signature, body: Buffer, header_length: bytes | None, registry: RegionRegistry
) -> tuple[Request, ResponseFormat]:
    """The request in a body. `header_length` is its Inference-Header-Content-Length."""
    binary: Buffer = b""
    if header_length is not None:
        split = int(header_length) if header_length.isdigit() and len(header_length) < 20 else -1
        if not 0 <= split <= len(body):
            raise RequestError(
                "Inference-Header-Content-Length must be a number from 0 to the body's length, "
                f"{len(body)}, not {quote(header_length.decode('latin-1'))}"
            )
        if split == 0:
            return _decode_raw(signature, body), ResponseFormat(binary_by_default=True)
        body, binary = memoryview(body)[:split], memoryview(body)[split:]

    parsed = _decode_body(body)
    inputs: dict[str, Tensor] = {}
    request = Request(inputs, (), parsed.id or "")
    for given in parsed.inputs:
        name, shape = given.name, given.shape
        dtype = signature.check_input(name, given.datatype, shape)
        if name in inputs:
            raise RequestError(f"input {name!r} is given twice")
        if given.parameters or given.data is None:
            binary = _decode_input(signature, given, dtype, binary, request, registry)
        else:
            inputs[name] = signature.from_json(name, dtype, shape, given.data)
    if binary:
        raise RequestError(f"the body has {len(binary)} bytes more than its inputs account for")
    if parsed.outputs or parsed.parameters:
        return request, _decode_options(parsed, request, registry)
    return request, _PLAIN


def _decode_input(
    signature: Signature,
    given: _Input,
    dtype: DType,
    binary: Buffer,
    request: Request,
    registry: RegionRegistry,
) -> Buffer:
    """Add an input that has more to it than data. Gives the binary data left for the next."""
    name, shape = given.name, given.shape
    size = None
    if given.parameters:
        size = given.parameters.pop("binary_data_size", None)
        if shared := shared_tensors.REGION in given.parameters:
            if size is not None or given.data is not None:
                raise RequestError(f"input {name!r} is in shared memory, and has data as well")
            shared_tensors.add_input(registry, request, name, dtype, shape, given.parameters)
        if given.parameters:
            parameters.apply_to_input(request, name, given.parameters)
        if shared:
            return binary
    if size is None:
        if given.data is None:
            # The file of a lone image needs no size, so that `cat` can make the body.
            if binary and dtype is BYTES and shape == [1] and name in signature.image_inputs:
                request.inputs[name] = strings([bytes(binary)], shape)
                return b""
            raise RequestError(f"input {name!r} has neither data nor binary_data_size")
        request.inputs[name] = signature.from_json(name, dtype, shape, given.data)
        return binary
    if given.data is not None:
        raise RequestError(f"input {name!r} has both data and binary_data_size")
    if parameters.unsigned("binary_data_size", size) > len(binary):
        raise RequestError(
            f"input {name!r} has binary_data_size {size}, but only {len(binary)} bytes are left "
            "after the JSON, whose length Inference-Header-Content-Length gives"
        )
    if dtype is BYTES and math.prod(shape) > offload.MANY_VALUES:
        offload.leave_loop()
    request.inputs[name] = from_buffer(name, dtype, shape, binary[:size])
    return binary[size:]


def _decode_options(parsed: _Body, request: Request, registry: RegionRegistry) -> ResponseFormat:
    format = ResponseFormat()
    if parsed.parameters:
        binary = parsed.parameters.pop("binary_data_output", False)
        format.binary_by_default = parameters.switch("binary_data_output", binary)
        parameters.apply_to_request(request, parsed.parameters)
    if parsed.outputs:
        for output in parsed.outputs:
            name, given, binary = output.name, output.parameters, format.binary_by_default
            if given:
                if shared_tensors.REGION in given:
                    format.shared_memory = format.shared_memory or {}
                    shared = shared_tensors.add_output(registry, request, name, given)
                    format.shared_memory[name] = shared
                binary = parameters.switch("binary_data", given.pop("binary_data", binary))
            format.binary[name] = binary
            if given:
                format.classes[name] = parameters.classes_wanted(given)
        request.outputs = tuple(format.binary)
    return format


def _decode_raw(signature: Signature, body: Buffer) -> Request:
    """A body that is nothing but the data of a model's only input."""
    if len(signature.inputs) != 1:
        raise RequestError(
            f"a raw binary request needs a model with one input; "
            f"{signature.model!r} has {len(signature.inputs)}"
        )
    (spec,) = signature.inputs.values()
    shape = [1, *spec.shape[1:]] if signature.max_batch_size else list(spec.shape)
    if spec.dtype is BYTES:
        if set(shape) != {1}:
            raise RequestError(f"a raw binary request needs input {spec.name!r} to be one string")
        return Request({spec.name: strings([bytes(body)], shape)})
    if shape.count(-1) > 1:
        raise RequestError(
            f"a raw binary request cannot tell the shape of input {spec.name!r}, "
            "which has more than one variable size"
        )
    if -1 in shape:
        shape[shape.index(-1)] = len(body) // (-math.prod(shape) * spec.dtype.itemsize)
    return Request({spec.name: from_buffer(spec.name, spec.dtype, shape, body)})
