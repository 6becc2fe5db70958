"""Responses, as Python models see them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from serve_app.backends.python import arguments
from serve_app.backends.python.errors import TritonError
from serve_app.backends.python.exceptions import TritonModelException
from serve_app.backends.python.tensor import Tensor
from serve_app.core.errors import RequestError
from serve_app.core.messages import Parameters, Request, Response, failure
from serve_app.core.parameters import scalar


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise arguments.wrong("error", "a TritonError", error)
        self._outputs = checked_tensors("output_tensors", output_tensors)
        self._error = error
        self._parameters = checked_parameters(parameters) if parameters else None

    @classmethod
    def _wrap(cls, response: Response) -> "InferenceResponse":
        """Wrap a response that comes from another model."""
        error = TritonError(str(response.error), response.error.code) if response.error else None
        wrapped = cls([Tensor._wrap(*x, None, False) for x in response.outputs.items()], error)
        wrapped._parameters = response.parameters
        return wrapped

    def _export(self, request: Request, note_unsent: Callable[[str], None]) -> Response:
        """`note_unsent` gets the name of each output that the request does not ask for."""
        if self._error is not None:
            return failure(self._error.message(), self._error.code())
        outputs = {}
        for tensor in self._outputs:
            if tensor._name in request.outputs:
                outputs[tensor._name] = tensor._export(request.by_reference, request.keep_on_gpu)
            else:
                note_unsent(tensor._name)
        return Response(outputs, None, self._parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def checked_tensors(name: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = arguments.items(name, given)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise arguments.wrong(f"each of {name}", "a Tensor", tensor)
    return tensors


def checked_parameters(given: Any) -> Parameters:
    if not isinstance(given, dict) or not all(isinstance(name, str | bytes) for name in given):
        raise TritonModelException("parameters must be a dict whose keys are strings")
    given = {_plain(name): _plain(value) for name, value in given.items()}
    try:
        # Through JSON, so that subclasses such as enums come out as the plain types.
        text = json.dumps({name: scalar(name, v) for name, v in given.items()}, ensure_ascii=False)
        plain: Parameters = json.loads(text.encode())
    except (RequestError, UnicodeError) as error:
        raise TritonModelException(str(error)) from None
    return plain


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return arguments.text("a parameter", value) if isinstance(value, bytes) else value


def find_tensor(tensors: list[Tensor], name: str | bytes) -> Tensor | None:
    wanted = arguments.text("name", name) if isinstance(name, bytes) else name
    for tensor in tensors:
        if tensor.name() == wanted:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return find_tensor(inference_response.output_tensors(), name)
