"""I/O binding: running a session on tensors that lie on the GPU, and leaving its outputs there."""

from typing import Any

import numpy as np
import onnxruntime as ort

from serve_app.backends.staging import Local
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.tensors import DTYPES

DEVICE = "cuda"
ELEMENT_TYPES = {
    DTYPES[datatype]: number
    for datatype, number in {
        "FP32": 1,
        "UINT8": 2,
        "INT8": 3,
        "UINT16": 4,
        "INT16": 5,
        "INT32": 6,
        "INT64": 7,
        "BOOL": 9,
        "FP16": 10,
        "FP64": 11,
        "UINT32": 12,
        "UINT64": 13,
        "BF16": 16,
    }.items()
}
"""ONNX's number for each dtype."""
_DTYPES = {number: dtype for dtype, number in ELEMENT_TYPES.items()}


def run_bound(
    session: ort.InferenceSession, inputs: dict[str, Local], names: list[str], options: Any
) -> list[Local]:
    """The runtime gives each concurrent run a stream, and waits for it before it returns."""
    binding = session.io_binding()
    for name, x in inputs.items():
        if isinstance(x, DeviceTensor):
            binding.bind_input(name, DEVICE, x.gpu, ELEMENT_TYPES[x.dtype], x.shape, x.address)
        else:
            binding.bind_cpu_input(name, np.require(x, requirements=["C", "A"]))
    for name in names:
        binding.bind_output(name, DEVICE)
    if not all(isinstance(x, DeviceTensor) for x in inputs.values()):
        binding.synchronize_inputs()  # It waits for the whole GPU.
    session.run_with_iobinding(binding, options)
    return [_output(value, session, binding) for value in binding.get_outputs()]


def _output(value: ort.OrtValue, *owners: object) -> DeviceTensor:
    """Its memory is from the session's arena, so it keeps the session alive."""
    shape = tuple(value.shape()) or (1,)
    return DeviceTensor(_DTYPES[value.element_type()], shape, 0, value.data_ptr(), (*owners, value))
