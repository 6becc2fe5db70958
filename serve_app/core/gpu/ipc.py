"""Tensors in a client's CUDA shared memory, which any process on its node can open by a handle."""

import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np

from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu import driver

_IDLE_S = 0.5
"""A region that goes unused for one or two of these is closed, so that its client can free it."""


class CudaRegion(msgspec.Struct, frozen=True, array_like=True, tag=True):
    name: str
    handle: bytes
    byte_size: int
    device_id: int
    """The GPU's number, as the client gave it."""
    gpu: str
    """The GPU's UUID."""
    registration: str
    """Tells this registration from a later one, whose handle may be the same."""


class CudaSlice(msgspec.Struct, frozen=True):
    """Where in a region one tensor lies."""

    region: CudaRegion
    offset: int
    byte_size: int


@dataclasses.dataclass(frozen=True, slots=True)
class InCudaRegion:
    """A tensor that the model's own process reads from a region, or has written to one."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    place: CudaSlice

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, shape: Sequence[int]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape))


class _OpenRegions:
    """Opening a handle takes longer than a small request, so a region stays open while in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[str, driver.Memory] = {}
        self._older: dict[str, driver.Memory] = {}

    def get(self, region: CudaRegion) -> driver.Memory:
        with self._lock:
            key = region.registration
            memory = self._recent.get(key) or self._older.get(key) or _open(region)
            if not (self._recent or self._older):
                threading.Thread(target=self._close_idle, name="cuda-ipc", daemon=True).start()
            self._recent[key] = memory
            return memory

    def _close_idle(self) -> None:
        while True:
            time.sleep(_IDLE_S)
            with self._lock:
                self._recent, self._older = {}, self._recent
                if not self._older:
                    return


def _open(region: CudaRegion) -> driver.Memory:
    what = f"shared memory region {quote(region.name)}"
    if region.gpu not in driver.usable_gpus():
        cause = "the model has moved to a replica that does not see its GPU; send the request again"
        raise RequestError(f"{what} is out of reach: {cause}", Code.UNAVAILABLE)
    gpu = driver.visible_gpus().index(region.gpu)
    try:
        memory = driver.Memory.from_ipc_handle(gpu, region.handle)
    except RequestError as error:
        hint = "its client must be another process on this node, and must not have freed it"
        raise RequestError(f"{what} cannot be opened: {error}; {hint}") from None
    if region.byte_size > memory.nbytes:
        cause = f"would end at byte {region.byte_size}, but its allocation has {memory.nbytes}"
        raise RequestError(f"{what} {cause}")
    return memory


open_region = _OpenRegions().get
"""A region's memory in this process. This can block: keep it off the event loop."""


def check_output_fits(output: str, nbytes: int, byte_size: int) -> None:
    if nbytes > byte_size:
        limit = f"its shared_memory_byte_size is {byte_size}"
        raise RequestError(f"output {output!r} takes {nbytes} bytes, but {limit}")
