"""BYTES inputs for runtimes that take `str`."""

from collections.abc import Collection

from serve_app.backends.stacking import Stacker
from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import read, strings


def execute_as_text(
    stacker: Stacker, requests: list[Request], names: Collection[str]
) -> list[Response]:
    """Execute with the inputs `names` decoded. A request with other bytes fails alone."""
    if not names:
        return stacker.execute(requests)
    refusals = {request: _decode(request, names) for request in requests}
    valid = [request for request in requests if refusals[request] is None]
    answers = iter(stacker.execute(valid) if valid else ())
    return [refusals[request] or next(answers) for request in requests]


def _decode(request: Request, names: Collection[str]) -> Response | None:
    for name in request.inputs.keys() & names:
        array = read(request.inputs[name])
        try:
            request.inputs[name] = strings([item.decode() for item in array.flat], array.shape)
        except UnicodeDecodeError:
            return failure(f"input {name!r} must be UTF-8 text", Code.INVALID_ARG)
    return None
