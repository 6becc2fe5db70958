"""The requests and results of the Python API, and their way to and from the server's own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serve_app.backends.python.datatypes import as_strings
from serve_app.core import dlpack, messages
from serve_app.core import parameters as reserved
from serve_app.core.errors import RequestError, describe
from serve_app.core.messages import Parameters, Response
from serve_app.core.tensors import (
    DATATYPES,
    LARGE_TENSOR_BYTES,
    MISSING_TEXT,
    Array,
    Tensor,
    read,
    strings,
)
from serve_app.core.values import is_missing


@dataclass
class Request:
    """An inference request, which may be reused. Its arrays must not change during a call."""

    model: str
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: Iterable[str] = ()
    """The outputs to return; by default all."""
    into: Mapping[str, Any] | None = None
    """The caller's own arrays, by output name, for the outputs to be written to."""
    parameters: Parameters | None = None
    """With the protocol's reserved names, such as sequence_id, priority and classification."""
    version: int | str = ""
    id: str = ""


class Result(dict[str, Array]):
    """The outputs of one response, by name. Only a large one may be read-only."""

    parameters: Parameters


def to_array(name: str, value: Any) -> Array:
    """A caller's value as an array, with no copy unless it is on a GPU or not contiguous."""
    if type(value) is not np.ndarray:
        try:
            if dlpack.is_dlpack(value) and not isinstance(value, np.ndarray):
                value = read(dlpack.from_dlpack(value))
            else:
                is_text = isinstance(value, list | tuple) and np.asarray(value).dtype.kind in "SU"
                value = np.asarray(value, object if is_text else None)
        except (RequestError, RuntimeError, ValueError) as error:
            raise RequestError(f"{name!r} is no tensor: {describe(error)}") from None
    array: Array = value
    if array.dtype.kind in "OSU":
        return _from_objects(array) if array.dtype.hasobject else as_strings(array)
    if array.dtype not in DATATYPES:
        raise RequestError(f"{name!r} has dtype {array.dtype}, which no model takes")
    return array if array.flags.c_contiguous else array.copy()


def _from_objects(array: Array) -> Array:
    """None and NaN are missing values, among numbers as among texts."""
    items = array.ravel().tolist()
    present = [item for item in items if not is_missing(item)]
    if len(present) == len(items):
        return as_strings(array)
    if present and all(isinstance(item, int | float) and float(item) == item for item in present):
        return np.reshape([np.nan if is_missing(item) else item for item in items], array.shape)
    marked = [MISSING_TEXT if is_missing(item) else item for item in items]
    return as_strings(strings(marked, array.shape))


def to_message(request: Request, convert: Callable[[str, Any], Tensor]) -> messages.Request:
    inputs = {name: convert(name, value) for name, value in request.inputs.items()}
    message = messages.Request(inputs, (), request.id)
    if isinstance(request.outputs, str):
        message.outputs = (request.outputs,)
    elif request.outputs:
        message.outputs = tuple(dict.fromkeys(request.outputs))
    if request.parameters:
        reserved.apply_to_request(message, request.parameters)
    return message


def buffers_of(request: Request) -> dict[str, Array]:
    buffers = {}
    for name, buffer in (request.into or {}).items():
        on_cpu = getattr(buffer, "__dlpack_device__", tuple)()[:1] == (dlpack.CPU,)
        if on_cpu and not isinstance(buffer, np.ndarray):
            buffer = dlpack.from_dlpack(buffer)
        is_array = isinstance(buffer, np.ndarray)
        if not (is_array and buffer.flags.c_contiguous and buffer.flags.writeable):
            raise RequestError(f"the buffer for {name!r} must be contiguous, writable CPU memory")
        buffers[name] = buffer
    return buffers


def to_result(response: Response, buffers: Mapping[str, Array] | None) -> Result:
    """A response's outputs, copied into the caller's `buffers` if any. Raises its error."""
    if response.error is not None:
        raise RequestError(str(response.error), response.error.code)
    result = Result(response.outputs)  # type: ignore[arg-type]
    result.parameters = response.parameters or {}
    for name, output in result.items():
        if not output.flags.writeable and output.nbytes < LARGE_TENSOR_BYTES:
            result[name] = output.copy()
    if not buffers:
        return result
    for name, buffer in buffers.items():
        if (array := result.get(name)) is None:
            cause = f"there is a buffer for {name!r}, but the response has no such output"
            raise RequestError(cause)
        if buffer.dtype != array.dtype or buffer.size < array.size:
            has = f"its buffer has {buffer.size} values of {buffer.dtype}"
            kind = f"{array.dtype} of shape {list(array.shape)}"
            raise RequestError(f"output {name!r} is {kind}, but {has}")
        if buffer.shape != array.shape:
            buffer = buffer.reshape(-1)[: array.size].reshape(array.shape)
        buffer[...] = array
        result[name] = buffer
    return result
