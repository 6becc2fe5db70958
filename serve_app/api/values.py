"""The requests and results of the Python API, and their way to and from the server's own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serve_app.backends.python import dlpack
from serve_app.backends.python.datatypes import as_strings
from serve_app.backends.python.errors import TritonModelException
from serve_app.core import messages
from serve_app.core import parameters as reserved
from serve_app.core.errors import RequestError, describe
from serve_app.core.messages import Parameters, Response
from serve_app.core.tensors import DATATYPES, LARGE_TENSOR_BYTES, Array, Tensor


@dataclass
class Request:
    """It can be edited and sent again. Its arrays must not change while a call has them."""

    model: str
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: Iterable[str] = ()
    """The outputs to return; by default all."""
    into: Mapping[str, Any] | None = None
    """Arrays of the caller's, for those outputs to be written to."""
    parameters: Parameters | None = None
    """With the protocol's reserved names, such as sequence_id, priority and classification."""
    version: int | str = ""
    id: str = ""


class Result(dict[str, Array]):
    """The outputs of one response, by name. Only a large one may be read-only."""

    parameters: Parameters


def to_array(name: str, value: Any) -> Array:
    """It is the same memory, unless that is on a GPU or not contiguous."""
    if type(value) is not np.ndarray:
        try:
            speaks = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
            is_dlpack = speaks or type(value).__name__ == "PyCapsule"
            is_text = isinstance(value, list | tuple) and np.asarray(value).dtype.kind in "SU"
            value = (
                dlpack.to_array(value)
                if is_dlpack
                else np.asarray(value, object if is_text else None)
            )
        except (TritonModelException, BufferError, RuntimeError, ValueError) as error:
            raise RequestError(f"{name!r} is no tensor: {describe(error)}") from None
    array: Array = value
    if array.dtype.kind in "OSU":
        return as_strings(array)
    if array.dtype not in DATATYPES:
        raise RequestError(f"{name!r} has dtype {array.dtype}, which no model takes")
    return array if array.flags.c_contiguous else array.copy()


def to_message(request: Request, convert: Callable[[str, Any], Tensor]) -> messages.Request:
    inputs = {name: convert(name, value) for name, value in request.inputs.items()}
    wanted = request.outputs
    outputs = (
        (wanted,) if isinstance(wanted, str) else tuple(dict.fromkeys(wanted)) if wanted else ()
    )
    message = messages.Request(inputs, outputs, request.id)
    if request.parameters:
        reserved.apply_to_request(message, request.parameters)
    return message


def buffers_of(request: Request) -> dict[str, Array]:
    buffers = {}
    for name, given in (request.into or {}).items():
        on_cpu = getattr(given, "__dlpack_device__", tuple)()[:1] == dlpack.CPU_DEVICE[:1]
        buffer = given if isinstance(given, np.ndarray) else on_cpu and dlpack.to_array(given)
        if buffer is False or not (buffer.flags.c_contiguous and buffer.flags.writeable):
            raise RequestError(f"the buffer for {name!r} must be contiguous, writable CPU memory")
        buffers[name] = buffer
    return buffers


def to_result(response: Response, buffers: Mapping[str, Array] | None) -> Result:
    """Raises the response's error."""
    if response.error is not None:
        raise RequestError(str(response.error), response.error.code)
    result = Result(response.outputs)  # type: ignore[arg-type]
    result.parameters = response.parameters or {}
    for name, output in result.items():
        if not output.flags.writeable and output.nbytes < LARGE_TENSOR_BYTES:
            result[name] = output.copy()
    for name, buffer in buffers.items() if buffers else ():
        if (array := result.get(name)) is None:
            raise RequestError(
                f"there is a buffer for {name!r}, but the response has no such output"
            )
        if buffer.dtype != array.dtype or buffer.size < array.size:
            raise RequestError(
                f"output {name!r} is {array.dtype} of shape {list(array.shape)}, but its buffer "
                f"has {buffer.size} values of {buffer.dtype}"
            )
        if buffer.shape != array.shape:
            buffer = buffer.reshape(-1)[: array.size].reshape(array.shape)
        buffer[...] = array
        result[name] = buffer
    return result
