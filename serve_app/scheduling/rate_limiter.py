"""Triton's rate limiter: a batch starts only once it holds the resources that its group names.

The instances are in several processes of a node, so each resource is a folder of locked files.
The kernel frees a lock however its process ends.

    NAME-DEVICE/
        needs-COUNT-MODEL-ID    locked while a model that needs COUNT is loaded
        holds-COUNT-MODEL-ID    locked while it runs a batch
        waits-TIME-MODEL-ID     locked while a batch waits; the earliest TIME goes first
        guard                   locked while anyone adds a file, or reads them
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from serve_app.config.model_config import ConfigError
from serve_app.core.messages import Response
from serve_app.scheduling.job import Executor, Job, OpenStream
from serve_app.storage.node_cache import exclusive_lock

_POLL_S = 0.002


class RateLimitedExecutor:
    """The scheduler awaits `acquire` for a batch, and `execute` gives the resources back."""

    def __init__(
        self,
        inner: Executor,
        label: str,
        limiter: Any,
        device: str,
        available: Sequence[str],
        folder: Path,
    ) -> None:
        """`limiter` is an instance group's, and `available` the setting rate_limit_resource."""
        self._inner = inner
        self.is_ready = inner.is_ready
        self._priority = max(1, limiter.priority)
        self._last_s = 0.0
        self._held: dict[Job, contextlib.ExitStack] = {}  # By the first job of each batch.
        self._resources = []
        names = [each.name for each in limiter.resources]
        if len(set(names)) < len(names):
            raise ConfigError("a rate_limiter lists a resource twice", "rate_limiter")
        # Everyone takes them in the same order, so no two wait for each other.
        for each in sorted(limiter.resources, key=lambda each: each.name):
            where = "" if getattr(each, "global") else device
            total = _available(each.name, where, available)
            if total is not None and each.count > total:
                cause = f"needs {each.count} of {each.name!r}, but rate_limit_resource has {total}"
                raise ConfigError(f"its rate_limiter {cause}", "rate_limiter", f'"{each.name}"')
            own_folder = folder / f"{_digest(each.name)}-{where}"
            self._resources.append(_Resource(own_folder, label, each.count, total))
        self._loaded = contextlib.ExitStack()
        for resource in self._resources:
            resource.add_entry("needs", resource.count, self._loaded)

    async def acquire(self, batch: list[Job]) -> None:
        # With priority N it queues as if it had come N - 1 executions later, and gets fewer turns.
        turn = time.monotonic() + (self._priority - 1) * self._last_s
        callers = {_digest(label) for job in batch for label in job.request.callers}
        with contextlib.ExitStack() as held:
            for resource in self._resources:
                await resource.acquire(int(turn * 1e9), callers, held)
            self._held[batch[0]] = held.pop_all()

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        began = time.monotonic()
        with self._held.pop(batch[0]):
            responses = self._inner.execute(batch, open_stream)
        self._last_s = time.monotonic() - began
        return responses

    def close(self) -> None:
        self._loaded.close()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _available(name: str, device: str, settings: Sequence[str]) -> int | None:
    """A count for one device wins over one for all."""
    counts = {}
    for text in settings:
        own_name, count, *own_device = text.split(":")
        if own_name == name:
            counts["".join(own_device)] = int(count)
    return counts.get(device, counts.get(""))


class _Resource:
    def __init__(self, folder: Path, label: str, count: int, total: int | None) -> None:
        """With no `total`, there is as much as the most demanding model needs."""
        folder.mkdir(parents=True, exist_ok=True)
        self.count = count
        self._folder, self._model, self._total = folder, _digest(label), total

    def add_entry(self, kind: str, number: int, until: contextlib.ExitStack) -> None:
        with exclusive_lock(self._folder / "guard"):
            until.enter_context(self._entry(kind, number))

    async def acquire(
        self, place: int, callers: Collection[str], until: contextlib.ExitStack
    ) -> None:
        with contextlib.ExitStack() as waiting:
            self.add_entry("waits", place, waiting)
            while not self._take(place, callers, until):
                await asyncio.sleep(_POLL_S)

    def _take(self, place: int, callers: Collection[str], until: contextlib.ExitStack) -> bool:
        """A model that holds the resource and waits for this call lends it, or both would hang."""
        with exclusive_lock(self._folder / "guard"):
            numbers: dict[str, list[int]] = {"needs": [self.count], "holds": [], "waits": [place]}
            for kind, number, model in self._live_entries():
                if kind == "holds" and model in callers:
                    return True
                numbers[kind].append(number)
            total = max(numbers["needs"]) if self._total is None else self._total
            if sum(numbers["holds"]) + self.count > total or place > min(numbers["waits"]):
                return False
            until.enter_context(self._entry("holds", self.count))
            return True

    @contextlib.contextmanager
    def _entry(self, kind: str, number: int) -> Iterator[None]:
        path = self._folder / f"{kind}-{number}-{self._model}-{uuid.uuid4().hex}"
        with exclusive_lock(path):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def _live_entries(self) -> Iterator[tuple[str, int, str]]:
        """A file that is not locked was left by a process that has died."""
        for name in set(os.listdir(self._folder)) - {"guard"}:
            kind, number, model, _ = name.split("-")
            with contextlib.suppress(FileNotFoundError), (self._folder / name).open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(file.name)
                except BlockingIOError:
                    yield kind, int(number), model
