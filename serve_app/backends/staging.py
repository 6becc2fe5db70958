"""Batches for a runtime on a GPU, with the setting `gpu_staging`.

Each request's input is copied straight to its rows of a buffer on the GPU: from the host through
pinned memory, or from wherever on the GPU it lies. There are twice as many sets of buffers as
instances, each with a stream, so that one batch is copied while another runs.
"""

import ctypes
import math
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from serve_app.backends.stacker import Stacker
from serve_app.config.model_config import ModelConfig
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.gpu.driver import Memory, Stream
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Array, read

Local: TypeAlias = Array | DeviceTensor
RunOnGpu: TypeAlias = Callable[[dict[str, Local], list[str], Stream], list[Local]]

GPU = 0  # A model's GPU is the first that its process sees.


class StagedBatches:
    def __init__(self, config: ModelConfig, run: RunOnGpu, instances: int) -> None:
        may_run = threading.Semaphore(instances)
        self._idle: queue.SimpleQueue[_StagingStacker] = queue.SimpleQueue()
        for _ in range(2 * instances):
            self._idle.put(_StagingStacker(config, run, may_run))

    def execute(self, batch: list[Request]) -> list[Response]:
        stacker = self._idle.get()
        try:
            return stacker.execute(batch)
        finally:
            self._idle.put(stacker)


class _Buffers:
    """A buffer for each tensor's name. They only grow, since freeing one stalls the whole GPU."""

    def __init__(self, allocate: Callable[[int, int], Memory]) -> None:
        self._allocate = allocate
        self._by_name: dict[str, Memory] = {}

    def get(self, name: str, nbytes: int) -> Memory:
        held = self._by_name.get(name)
        if held is None or held.nbytes < nbytes:
            size = max(nbytes, held.nbytes * 3 // 2 if held else 0)
            held = self._by_name[name] = self._allocate(GPU, size)
        return held


class _StagingStacker(Stacker):
    """It has one batch at a time."""

    def __init__(self, config: ModelConfig, run: RunOnGpu, may_run: threading.Semaphore) -> None:
        super().__init__(config, self._run_when_copied)
        self._run_on_gpu = run
        self._may_run = may_run
        self._stream = Stream(GPU)
        self._pinned, self._on_gpu = _Buffers(Memory.pinned), _Buffers(Memory.on_gpu)
        self._keeps_outputs = False

    def execute(self, batch: list[Request]) -> list[Response]:
        self._keeps_outputs = any(request.keep_on_gpu for request in batch)
        try:
            responses = super().execute(batch)
        finally:
            self._stream.wait()  # After an error, copies from the requests may still be queued.
        for request, response in zip(batch, responses, strict=True):
            if self._keeps_outputs and not request.keep_on_gpu:
                response.outputs = {name: read(x) for name, x in response.outputs.items()}
        return responses

    def _stack(self, name: str, batch: list[Request]) -> Any:
        parts = [request.inputs[name] for request in batch]
        first, nbytes = parts[0], sum(part.nbytes for part in parts)
        if first.dtype.hasobject:
            return super()._stack(name, batch)
        shape = first.shape
        if self._batched and name in self._ragged:
            shape = (sum(math.prod(part.shape) for part in parts),)
        elif len(parts) > 1:
            shape = (sum(part.shape[0] for part in parts), *shape[1:])
        target, offset = self._on_gpu.get(name, nbytes), 0
        for part in parts:
            if isinstance(part, DeviceTensor):
                source = part.address
            else:
                source = self._pinned.get(name, nbytes).address + offset
                array = np.ascontiguousarray(read(part))
                ctypes.memmove(source, array.ctypes.data, part.nbytes)
            self._stream.copy(target.address + offset, source, part.nbytes)
            offset += part.nbytes
        return DeviceTensor(first.dtype, shape, GPU, target.address, target)

    def _run_when_copied(self, inputs: dict[str, Any], names: list[str]) -> list[Any]:
        self._stream.wait()
        with self._may_run:
            outputs = self._run_on_gpu(inputs, names, self._stream)
        if self._keeps_outputs:
            return outputs
        return [self._download(name, x) for name, x in zip(names, outputs, strict=True)]

    def _download(self, name: str, output: Local) -> Array:
        if not isinstance(output, DeviceTensor):
            return output
        pinned, array = self._pinned.get(name, output.nbytes), np.empty(output.shape, output.dtype)
        self._stream.copy(pinned.address, output.address, output.nbytes)
        self._stream.wait()
        ctypes.memmove(array.ctypes.data, pinned.address, output.nbytes)
        return array
