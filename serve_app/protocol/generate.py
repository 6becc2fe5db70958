"""The generate extension: a flat JSON object in, and one out for each response."""

import contextlib
import itertools
import math
from typing import Any, cast

from serve_app.config.signature import Signature, TensorSpec, fits
from serve_app.config.strict import suggest
from serve_app.core import parameters, values
from serve_app.core.errors import RequestError, quote
from serve_app.core.long_array import long_array
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import DTYPES, Array, Buffer
from serve_app.protocol import json_text
from serve_app.protocol.json_tensors import json_values, splice
from serve_app.routing.served_model import ServedModel

_MAX_RANK = 32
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
            shape = _shape(spec, _nesting(name, data, _MAX_RANK))
            signature.check_input(name, spec.datatype, shape)
            request.inputs[name] = _tensor(signature, spec, shape, data)
    if isinstance(given.get("id"), str):
        request.id = given["id"]
    for name, value in given.items():
        if isinstance(value, list):
            takes = f"it takes {list(signature.inputs)}{suggest(name, signature.inputs)}"
            cause = f"{quote(name)} is a list, so no parameter, and the model has no such input"
            raise RequestError(f"{cause}; {takes}")
    signature.check(request)  # Now, so that a wrong request gets a plain error and not a stream.
    parameters.apply_to_request(request, given)
    return request


def _tensor(signature: Signature, spec: TensorSpec, shape: list[int], data: list[Any]) -> Array:
    """A table model gets whole numbers as they came. Its backend makes exact floats of them."""
    if signature.is_table and spec.datatype == "FP64":
        with contextlib.suppress(RequestError):
            return values.from_json(spec.name, DTYPES["INT64"], shape, data)
    return signature.from_json(spec.name, spec.dtype, shape, data)


def _nesting(name: str, data: list[Any], levels_left: int) -> list[int]:
    """The shape of nested lists. Of a flat list, only the first item is looked at."""
    long = long_array(data)
    items = itertools.chain.from_iterable(long.chunks() if long else [data])
    count, first = long.count if long else len(data), next(items, None)
    if type(first) is not list:
        return [count]
    if not levels_left:
        raise RequestError(f"the data of input {name!r} is nested more than {_MAX_RANK} deep")
    inner = _nesting(name, first, levels_left - 1)
    if any(type(x) is not list or _nesting(name, x, levels_left - 1) != inner for x in items):
        raise RequestError(f"the lists in input {name!r} must all have the same length")
    return [count, *inner]


def _shape(spec: TensorSpec, nesting: list[int]) -> list[int]:
    """Nested lists give the shape, with or without the first dimensions if those may be 1.

    Otherwise the last variable dimension takes up the values, and any other is 1.
    """
    nested, count = [1] * (len(spec.shape) - len(nesting)) + nesting, math.prod(nesting)
    if len(nesting) > 1 and (fits(nested, spec.shape) or len(nesting) == len(spec.shape)):
        return nested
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
