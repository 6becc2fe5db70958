"""Joins the tensors of a batch's requests, and splits the outputs among them again."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from serve_app.config.hidden_tensors import batch_inputs, scattered_outputs
from serve_app.config.model_config import ModelConfig, datatype_of
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import DTYPES, Array, read
from serve_app.telemetry import stages


class Stacker:
    def __init__(
        self, config: ModelConfig, run: Callable[[dict[str, Array], list[str]], list[Array]]
    ) -> None:
        self._run = run
        self._batched: bool = config.max_batch_size > 0
        self._ragged = {entry.name for entry in config.input if entry.allow_ragged_batch}
        self._outputs: list[str] = [entry.name for entry in config.output]
        self._batch_inputs = batch_inputs(config)
        self._scattered = scattered_outputs(config)

    def execute(self, batch: list[Request]) -> list[Response]:
        wanted = {name for request in batch for name in request.outputs}
        names = [name for name in self._outputs if name in wanted]
        inputs = {name: self._stack(name, batch) for name in batch[0].inputs}
        for name, entry in self._batch_inputs.items():
            inputs[name] = self._batch_input(entry, _shapes(batch, entry.source_input[0]))
        responses = [Response() for _ in batch]
        stages.model_begins()
        outputs = self._run(inputs, names)
        stages.model_ends()
        for name, array in zip(names, outputs, strict=True):
            shares = self._split(name, array, batch)
            for request, response, share in zip(batch, responses, shares, strict=True):
                if name in request.outputs:
                    response.outputs[name] = share
        return responses

    def _stack(self, name: str, batch: list[Request]) -> Array:
        arrays = [read(request.inputs[name]) for request in batch]
        if self._batched and name in self._ragged:
            arrays = [array.reshape(-1) for array in arrays]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def _batch_input(self, entry: Any, shapes: list[tuple[int, ...]]) -> Array:
        """Compute a `batch_input`, which tells the model where requests lie in a ragged input."""
        counts = [math.prod(shape) for shape in shapes]
        values: Any = counts
        if entry.kind == entry.BATCH_ACCUMULATED_ELEMENT_COUNT:
            values = np.cumsum(counts)
        elif entry.kind == entry.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            values = np.cumsum([0, *counts])
        elif entry.kind == entry.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            values = np.zeros(max(counts))
        elif entry.kind in (entry.BATCH_ITEM_SHAPE, entry.BATCH_ITEM_SHAPE_FLATTEN):
            values = [s[1:] for s in shapes for _ in range(s[0])] if self._batched else shapes
            if entry.kind == entry.BATCH_ITEM_SHAPE_FLATTEN:
                values = np.ravel(values)
        return np.asarray(values, DTYPES[datatype_of(entry)])

    def _split(self, name: str, array: Array, batch: list[Request]) -> list[Array]:
        if name in self._scattered:
            shapes = _shapes(batch, self._scattered[name])
            counts = [math.prod(shape) for shape in shapes]
            if array.size != sum(counts):
                cause = f"has {array.size} values, but its batch_output needs {sum(counts)}"
                raise wrong_output(name, cause)
            shares = _cut(array.reshape([array.size]), counts)
            return [share.reshape(shape) for share, shape in zip(shares, shapes, strict=True)]
        if not self._batched or not batch[0].inputs:
            return [array] * len(batch)
        rows = [next(iter(request.inputs.values())).shape[0] for request in batch]
        if array.shape[:1] != (sum(rows),):
            cause = f"has shape {list(array.shape)} for a batch of {sum(rows)}"
            hint = "a model whose first dimension is not the batch needs max_batch_size 0"
            raise wrong_output(name, f"{cause}; {hint}")
        return _cut(array, rows)


def wrong_output(name: str, cause: str) -> RequestError:
    return RequestError(f"output {name!r} {cause}", Code.INTERNAL)


def _shapes(batch: list[Request], name: str) -> list[tuple[int, ...]]:
    return [request.inputs[name].shape if name in request.inputs else (0,) for request in batch]


def _cut(array: Array, sizes: list[int]) -> list[Array]:
    shares, start = [], 0
    for size in sizes:
        shares.append(array[start : start + size])
        start += size
    return shares
