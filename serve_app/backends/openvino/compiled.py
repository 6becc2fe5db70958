"""A compiled model, run on NumPy arrays."""

import threading
from typing import Any

import numpy as np

from serve_app.backends.openvino.runtime import cause_of, ov
from serve_app.core.errors import Code, RequestError
from serve_app.core.tensors import BF16, Array, strings


class Compiled:
    """Any thread may run it. Each gets an infer request of its own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._local = threading.local()

    def run(self, inputs: dict[int, Array], outputs: list[int]) -> list[Array]:
        try:
            if not hasattr(self._local, "request"):
                self._local.request = self._model.create_infer_request()
            request = self._local.request
            # A tensor borrows its array's memory, so these must outlive the call.
            arrays = {i: np.require(a, requirements=["C", "A", "W"]) for i, a in inputs.items()}
            for index, array in arrays.items():
                request.set_input_tensor(index, _to_runtime(array))
            request.infer(share_outputs=True, decode_strings=False)
            return [_from_runtime(request.get_output_tensor(index)) for index in outputs]
        except RuntimeError as error:
            raise RequestError(f"OpenVINO failed: {cause_of(error)}", Code.INTERNAL) from None


def _to_runtime(array: Array) -> Any:
    if array.dtype.hasobject:
        tensor = ov.Tensor(list(array.flat)) if array.size else ov.Tensor(ov.Type.string, [0])
        tensor.shape = ov.Shape(array.shape)
        return tensor
    if array.dtype == BF16:
        return ov.Tensor(array.view(np.uint16), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(array, shared_memory=bool(array.size))


def _from_runtime(tensor: Any) -> Array:
    """A copy, since the next run reuses the memory."""
    if tensor.element_type == ov.Type.string:
        array = strings(tensor.bytes_data.ravel().tolist(), list(tensor.shape))
    elif tensor.element_type == ov.Type.bf16:
        array = tensor.data.view(BF16).copy()
    else:
        array = tensor.data.copy()
    return np.atleast_1d(array)
