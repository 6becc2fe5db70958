"""The response cache. It is in the caller, so a hit needs no replica, and wakes none."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from serve_app.core import messages
from serve_app.core.messages import FROM_CACHE, Parameters, Request, Respond, Response
from serve_app.core.tensors import DATATYPES, Array, Tensor, byte_size, to_buffer
from serve_app.telemetry.recorder import RequestCounter

_ENTRY_BYTES = 512
_OUTPUT_BYTES = 256
_STRING_BYTES = 40
"""What Python spends on an entry, an output and a string, beyond their data."""


class _Entry(NamedTuple):
    asked: frozenset[str]
    outputs: dict[str, Array]
    parameters: Parameters | None
    size: int


class ResponseCache:
    """The cache that all models of one process share. The least recently used entry goes first."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: OrderedDict[tuple[CachedModel, bytes], _Entry] = OrderedDict()
        self._owners: set[CachedModel] = set()

    def get(self, owner: "CachedModel", key: bytes) -> _Entry | None:
        entry = self._entries.get((owner, key))
        if entry is not None:
            self._entries.move_to_end((owner, key))
        return entry

    def put(self, owner: "CachedModel", key: bytes, entry: _Entry) -> None:
        if owner in self._owners:
            replaced = self._entries.pop((owner, key), None)
            self._entries[owner, key] = entry
            self.used += entry.size - (replaced.size if replaced else 0)
            while self.used > self.capacity():
                self.used -= self._entries.popitem(last=False)[1].size

    def add_owners(self, owners: "Iterable[CachedModel]") -> None:
        self._owners.update(owners)

    def remove_owners(self, gone: "set[CachedModel]") -> None:
        if gone:
            self._owners -= gone
            for key in [key for key in self._entries if key[0] in gone]:
                self.used -= self._entries.pop(key).size


class CachedModel(messages.Wrapper):
    """Answers from the cache where it can, and otherwise from one loaded version."""

    def __init__(
        self,
        cache: ResponseCache,
        meter: RequestCounter,
        inner: messages.Servable,
        runs_python: bool,
    ) -> None:
        self._runs_python = runs_python
        self._cache = cache
        self._meter = meter
        self._inner = inner

    def submit(self, request: Request, respond: Respond) -> None:
        began = time.monotonic()
        # An ensemble's answer repeats the request's sequence, and may depend on it.
        is_cacheable = self._cache.capacity() and not request.correlation_id
        key = _key(request, self._runs_python) if is_cacheable else None
        if key is None:
            self._inner.submit(request, respond)
            return
        asked, entry = frozenset(request.outputs), self._cache.get(self, key)
        if entry is None or not asked <= entry.asked:
            took_s = time.monotonic() - began
            self._inner.submit(request, partial(self._keep, key, asked, took_s, respond))
            return
        outputs: dict[str, Tensor] = {name: t for name, t in entry.outputs.items() if name in asked}
        self._count("cache_hit", time.monotonic() - began)
        parameters = dict(entry.parameters) if entry.parameters else None
        respond(Response(outputs, parameters=parameters, timing=FROM_CACHE))

    def _keep(
        self, key: bytes, asked: frozenset[str], took_s: float, respond: Respond, response: Response
    ) -> None:
        began = time.monotonic()
        arrays = {name: t for name, t in response.outputs.items() if isinstance(t, np.ndarray)}
        size = _ENTRY_BYTES + len(repr(response.parameters)) + sum(map(_size, arrays.values()))
        whole = response.error is None and len(arrays) == len(response.outputs)
        if whole and size <= self._cache.capacity():
            copies = {name: array.copy() for name, array in arrays.items()}
            for array in copies.values():
                array.flags.writeable = False
            parameters = dict(response.parameters) if response.parameters else None
            self._cache.put(self, key, _Entry(asked, copies, parameters, size))
        self._count("cache_miss", took_s + time.monotonic() - began)
        respond(response)

    def _count(self, kind: str, seconds: float) -> None:
        other = self._meter.counters().other
        other[kind] += 1
        other[f"{kind}_s"] += seconds


def _size(array: Array) -> int:
    strings = array.size if array.dtype.hasobject else 0
    return _OUTPUT_BYTES + byte_size(array) + _STRING_BYTES * strings


def _key(request: Request, runs_python: bool) -> bytes | None:
    """A digest of all that a model can see of a request. None if an input is not in memory."""
    seen: list[object] = [sorted(request.parameters.items()), request.input_parameters]
    if runs_python:
        seen += [request.id, request.flags, request.timeout_us, sorted(request.outputs)]
    digest = hashlib.sha256(ascii(seen).encode())
    for name, tensor in sorted(request.inputs.items()):
        if not isinstance(tensor, np.ndarray):
            return None
        data = to_buffer(tensor)
        digest.update(repr((name, DATATYPES[tensor.dtype], tensor.shape, len(data))).encode())
        digest.update(data)
    return digest.digest()
