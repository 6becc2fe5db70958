"""Requests, as Python models see them."""

import json

from serve_app.backends.python.tensor import Tensor
from serve_app.messages import Request


class InferenceRequest:
    def __init__(self, request: Request) -> None:
        self._request = request
        parameters = request.input_parameters or {}
        self._inputs = [
            Tensor._wrap(name, data, parameters.get(name)) for name, data in request.inputs.items()
        ]

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._request.id

    def correlation_id(self) -> int | str:
        return self._request.correlation_id

    def flags(self) -> int:
        return self._request.flags

    def timeout(self) -> int:
        return self._request.timeout_us

    def parameters(self) -> str:
        return json.dumps(self._request.parameters, ensure_ascii=False, separators=(",", ":"))

    def requested_output_names(self) -> set[str]:
        return set(self._request.outputs)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
