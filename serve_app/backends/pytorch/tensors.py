"""Tensors between NumPy and PyTorch."""

import numpy as np
import torch

from serve_app.core.tensors import BF16, DATATYPES, Array


def to_torch(array: Array, device: torch.device) -> torch.Tensor:
    # A model may write to its inputs, and compiled code assumes their strides.
    array = np.require(array, requirements=["A", "C", "W"])
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().to("cpu", copy=True)  # It may be a buffer that the model reuses.
    if tensor.dtype == torch.bfloat16:
        return np.atleast_1d(tensor.view(torch.int16).numpy().view(BF16))
    return np.atleast_1d(tensor.numpy())


def datatype(dtype: torch.dtype) -> str:
    """The protocol's name for it, or PyTorch's if the protocol has none."""
    names = {f"torch.{known.name}": name for known, name in DATATYPES.items()}
    return names.get(str(dtype), str(dtype))
