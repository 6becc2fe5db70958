"""DLPack to and from NumPy arrays. Manta's tensors are always on the CPU.

NumPy's DLPack has neither BF16 nor GPU memory. PyTorch, which is what such tensors come from and
go to, does that part.
"""

import importlib
from typing import Any

import numpy as np

from serve_app.backends.python.errors import TritonModelException
from serve_app.core.errors import describe
from serve_app.core.tensors import BF16, Array

CPU_DEVICE = (1, 0)


class _Capsule:
    """Wraps a bare capsule, which models pass, since NumPy needs an object with `__dlpack__`."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def to_capsule(array: Array, **options: Any) -> Any:
    if array.dtype.kind in "OSU":
        raise TritonModelException("DLPack cannot carry strings")
    if array.dtype != BF16:
        return array.__dlpack__(**options)
    torch = _torch("a BF16 tensor")
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).__dlpack__()


def to_array(source: Any) -> Array:
    has_protocol = hasattr(source, "__dlpack__")
    if not has_protocol and type(source).__name__ != "PyCapsule":
        raise TritonModelException(f"expected a DLPack tensor, not a {type(source).__name__}")
    try:
        return np.from_dlpack(source if has_protocol else _Capsule(source), device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        torch = _torch(f"this tensor ({describe(error)})")
    tensor = (source if isinstance(source, torch.Tensor) else torch.from_dlpack(source)).detach()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.cpu().view(torch.int16).numpy().view(BF16))
    return np.asarray(tensor.cpu().numpy())


def _torch(purpose: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError:
        raise TritonModelException(f"DLPack needs PyTorch for {purpose}") from None
