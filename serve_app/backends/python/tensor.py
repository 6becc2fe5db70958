"""Tensors, as Python models see them."""

import json
from typing import Any

import numpy as np

from serve_app.backends.python import dlpack
from serve_app.backends.python.datatypes import as_strings, numpy_to_triton_type
from serve_app.backends.python.errors import TritonModelException
from serve_app.core import tensors
from serve_app.core.messages import Parameters
from serve_app.core.tensors import DATATYPES, Array


class Tensor:
    __slots__ = ("_data", "_name", "_parameters")

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not isinstance(name, str) or not name:
            raise TritonModelException(f"a tensor's name is a string with text in it, not {name!r}")
        if not isinstance(numpy_array, np.ndarray):
            if not isinstance(numpy_array, np.generic):
                kind = type(numpy_array).__name__
                raise TritonModelException(f"tensor {name!r} needs a NumPy array, not a {kind}")
            numpy_array = np.asarray(numpy_array)
        if numpy_array.dtype not in DATATYPES and numpy_array.dtype.kind not in "SU":
            cause = f"has dtype {numpy_array.dtype}, which the protocol cannot carry"
            raise TritonModelException(f"tensor {name!r} {cause}")
        self._name = name
        self._data: tensors.Tensor = numpy_array
        self._parameters: Parameters | None = None

    @classmethod
    def _wrap(
        cls, name: str, data: tensors.Tensor, parameters: Parameters | None = None
    ) -> "Tensor":
        """Wrap a tensor that comes from the server, and so needs no checks."""
        tensor = cls.__new__(cls)
        tensor._name, tensor._data, tensor._parameters = name, data, parameters
        return tensor

    def _export(self, by_reference: bool) -> tensors.Tensor:
        """The values for the server to keep. They are copied, since models reuse their arrays."""
        data = self._data
        if isinstance(data, tensors.Stored):
            return data
        return (
            as_strings(data) if data.dtype.kind in "OSU" else tensors.snapshot(data, by_reference)
        )

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._data.dtype)

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Array:
        array = self._data
        if isinstance(array, tensors.Stored):
            array = self._data = tensors.read(array)
        if not array.flags.behaved:  # Models write to their inputs.
            array = self._data = array.copy()
        return array

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self.as_numpy())

    def __dlpack__(self, stream: object = None, **options: Any) -> Any:
        return dlpack.to_capsule(self.as_numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    @staticmethod
    def from_dlpack(name: str, dlpack_tensor: Any) -> "Tensor":
        """A tensor from DLPack. It shares memory that is on the CPU, and copies from a GPU."""
        return Tensor(name, dlpack.to_array(dlpack_tensor))

    def parameters(self) -> str:
        """The parameters that the client gave this input, as JSON. Triton has no such method."""
        return json.dumps(self._parameters or {})

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, dtype={self._data.dtype}, shape={self.shape()})"
