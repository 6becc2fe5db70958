"""What the backends for tables share: columns as tensors, and a bad row that fails alone."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from serve_app.backends.graph import GraphTensor
from serve_app.backends.stacking import StackingBackend
from serve_app.config.model_config import ModelConfig, data_type_for, datatype_of
from serve_app.config.signature import TensorSpec
from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import DATATYPES, Array, strings

MAX_ROWS = 32_768
"""The `max_batch_size` of a model whose config lists no tensors."""

unpickling = threading.Lock()
"""Held while a pickle loads. Two that import the same package at once can both fail."""

Tensors = Mapping[str, GraphTensor]
"""Tensors by name. Their shapes leave out the rows."""


class TableBackend(StackingBackend):
    def declare(self, inputs: Tensors, outputs: Tensors, batches: bool = True) -> None:
        """Give the config these inputs unless it lists some, and likewise the outputs."""
        config = self.context.config
        if batches and not (config.input or config.output):
            config.max_batch_size = config.max_batch_size or MAX_ROWS
            if not config.WhichOneof("scheduling_choice"):
                config.dynamic_batching.SetInParent()
        rows = () if config.max_batch_size else (-1,)
        for entries, tensors in ((config.input, inputs), (config.output, outputs)):
            for name, tensor in {} if entries else tensors.items():
                dims = (*rows, *(tensor.shape or (1,)))
                entry = entries.add(name=name, data_type=data_type_for(tensor.datatype), dims=dims)
                if tensor.optional:
                    entry.optional = True

    def prepare(self, config: ModelConfig) -> None:
        batched = config.max_batch_size > 0
        self.outputs = {entry.name: TensorSpec(entry, batched) for entry in config.output}
        self.text_inputs = [entry.name for entry in config.input if datatype_of(entry) == "BYTES"]

    def execute_requests(self, requests: list[Request]) -> list[Response]:
        """A runtime refuses a whole batch for one bad value. So a failed batch is halved."""
        try:
            return super().execute_requests(requests)
        except Exception as error:
            if len(requests) > 1:
                half = len(requests) // 2
                first = self.execute_requests(requests[:half])
                return first + self.execute_requests(requests[half:])
            if isinstance(error, RequestError):
                return [failure(str(error), error.code)]
            code = Code.INVALID_ARG if self.is_bad_input(error) else Code.INTERNAL
            return [failure(describe(error), code)]

    def is_bad_input(self, error: Exception) -> bool:
        return isinstance(error, ValueError)

    def as_output(self, name: str, values: Any) -> Array:
        """A runtime's result, in the datatype and rank that the config gives this output."""
        spec = self.outputs[name]
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if spec.datatype != "BYTES" and any(isinstance(x, str) for x in array.flat[:1]):
            cause = f"the model gave text for output {name!r}, which is {spec.datatype}"
            raise RequestError(f"{cause}; list it as TYPE_STRING in a config.pbtxt", Code.INTERNAL)
        if spec.datatype == "BYTES":
            texts = [x if isinstance(x, bytes) else str(x).encode() for x in array.flat]
            array = strings(texts, array.shape)
        else:
            array = array.astype(spec.dtype, order="C")
        missing = len(spec.model_shape) - array.ndim
        return array.reshape((*array.shape, *[1] * missing))


def datatype_for(dtype: Any) -> str:
    """The protocol's datatype for NumPy's. Whatever is no number travels as text."""
    dtype = np.dtype(dtype)
    return DATATYPES[dtype] if dtype.kind in "biuf" else "BYTES"


def data_frame(inputs: dict[str, Array], columns: list[str]) -> Any:
    """A pandas table of those `columns` that are among the inputs."""
    import pandas

    given = {name: inputs[name].reshape(-1) for name in columns if name in inputs}
    return pandas.DataFrame(given)
