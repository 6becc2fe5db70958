"""Batches for runtimes that take one set of tensors: requests stacked, and outputs split again."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from serve_app.errors import Code, RequestError
from serve_app.messages import Request, Response
from serve_app.repository.config import ModelConfig
from serve_app.tensors import Array, read

Run: TypeAlias = Callable[[dict[str, Array], list[str]], list[Array]]
"""Runs a model on its inputs, and gives the named outputs."""


class Stacker:
    def __init__(self, config: ModelConfig, run: Run) -> None:
        self._run = run
        self._batched: bool = config.max_batch_size > 0
        self._ragged = {entry.name for entry in config.input if entry.allow_ragged_batch}
        self._outputs: list[str] = [entry.name for entry in config.output]

    def execute(self, batch: list[Request]) -> list[Response]:
        wanted = {name for request in batch for name in request.outputs}
        names = [name for name in self._outputs if name in wanted]
        inputs = {name: self._stack(name, batch) for name in batch[0].inputs}
        outputs = dict(zip(names, self._run(inputs, names), strict=True))
        if not self._batched or not inputs:
            return [Response({n: a for n, a in outputs.items() if n in r.outputs}) for r in batch]
        return self._split(outputs, batch)

    def _stack(self, name: str, batch: list[Request]) -> Array:
        arrays = [read(request.inputs[name]) for request in batch]
        if self._batched and name in self._ragged:
            arrays = [array.reshape(-1) for array in arrays]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def _split(self, outputs: dict[str, Array], batch: list[Request]) -> list[Response]:
        rows = [next(iter(request.inputs.values())).shape[0] for request in batch]
        for name, array in outputs.items():
            if array.shape[:1] != (sum(rows),):
                raise RequestError(
                    f"output {name!r} has shape {list(array.shape)} for a batch of {sum(rows)}; "
                    "a model whose first dimension is not the batch needs max_batch_size 0",
                    Code.INTERNAL,
                )
        responses, start = [], 0
        for request, count in zip(batch, rows, strict=True):
            share = slice(start, start + count)
            wanted = request.outputs
            responses.append(Response({n: a[share] for n, a in outputs.items() if n in wanted}))
            start += count
        return responses
