"""The generate extension: a flat JSON object in, and one out for each response."""

import math
from typing import Any, cast

from serve_app.config.signature import Signature, TensorSpec
from serve_app.core import parameters, values
from serve_app.core.errors import RequestError
from serve_app.core.long_array import long_array
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Array, Buffer
from serve_app.protocol import json_text
from serve_app.protocol.json_tensors import json_values, splice
from serve_app.routing.data_plane import ServedModel

_decode_body = json_text.Decoder(dict[str, Any]).decode


def decode(signature: Signature, body: Buffer) -> Request:
    """A key that names an input, even within `parameters`, is one. The rest are parameters."""
    given = _decode_body(body)
    request = Request({})
    if "parameters" not in signature.inputs:
        nested = given.pop("parameters", {})
        if not isinstance(nested, dict):
            raise RequestError("parameters must be an object")
        if twice := sorted(nested.keys() & given.keys() & signature.inputs.keys()):
            raise RequestError(f"input {twice[0]!r} is given twice")
        given |= nested
    for name, spec in signature.inputs.items():
        if name in given:
            value = given.pop(name)
            data = value if isinstance(value, list) else [value]
            long = long_array(data)
            shape = _shape(spec, long.count if long else len(data))
            signature.check_input(name, spec.datatype, shape)
            request.inputs[name] = values.from_json(name, spec.dtype, shape, data)
    if isinstance(given.get("id"), str):
        request.id = given["id"]
    parameters.apply_to_request(request, given)
    signature.check(request)  # Now, so that a wrong request gets a plain error and not a stream.
    return request


def _shape(spec: TensorSpec, count: int) -> list[int]:
    """The last variable dimension takes up the values, and any other is 1."""
    shape = [abs(size) for size in spec.shape]
    variable = [axis for axis, size in enumerate(spec.shape) if size == -1]
    if variable:
        shape[variable[-1]] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise RequestError(f"input {spec.name!r} has {count} values, but shape {list(spec.shape)}")
    return shape


def encode(model: ServedModel, request_id: str, response: Response) -> bytes:
    reply: dict[str, Any] = {"id": request_id} if request_id else {}
    reply |= {"model_name": model.name, "model_version": model.version}
    large: list[list[bytes]] = []
    for name, array in cast("dict[str, Array]", response.outputs).items():
        if name not in reply:
            reply[name] = json_values(name, array, large, brackets=array.size != 1)
    for name, value in (response.parameters or {}).items():
        reply.setdefault(name, value)
    text = json_text.encode(reply)
    return splice(text, large) if large else text
