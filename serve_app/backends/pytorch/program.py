"""What PyTorch's formats share: the interface to a loaded model, and tensor conversions."""

import abc
import re
from typing import Any

import numpy as np
import torch

from serve_app.config.model_config import ModelConfig
from serve_app.core import dlpack
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.tensors import BF16, DATATYPES, Array

_INDEXED = re.compile(r".*?__([0-9]+)")


class Program(abc.ABC):
    def complete(self, config: ModelConfig) -> None:  # noqa: B027
        """Add to the config what the file tells. Most formats record no shapes or datatypes."""

    @abc.abstractmethod
    def bind(self, config: ModelConfig) -> None:
        """Find the config's inputs and outputs in the model, or raise ConfigError."""

    @abc.abstractmethod
    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Any]:
        """Run the model, and return the named outputs as it gives them."""


def positions(names: list[str]) -> dict[str, int]:
    """Each name's position: its index if all have the form `name__index`, or else its order."""
    indexed = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    return indexed if len(indexed) == len(names) else {name: i for i, name in enumerate(names)}


def to_torch(array: Array | DeviceTensor, device: torch.device) -> torch.Tensor:
    if isinstance(array, DeviceTensor):
        return torch.utils.dlpack.from_dlpack(dlpack.to_capsule(array))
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
    """The protocol's name for a dtype, or PyTorch's if the protocol has none."""
    names = {f"torch.{known.name}": name for known, name in DATATYPES.items()}
    return names.get(str(dtype), str(dtype))
