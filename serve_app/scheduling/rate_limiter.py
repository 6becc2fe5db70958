"""Triton's rate limiter: an instance runs only while it holds the resources that it names.

The instances are in several processes of a node, so each resource is a folder of locked files.
The kernel frees a lock however its process ends.

    NAME-DEVICE/
        needs-COUNT-ID          locked while an instance that needs COUNT is loaded
        holds-COUNT-ID          locked while it runs
        waits-TIME-ID           locked while it waits; the earliest TIME goes first
        guard                   locked while anyone adds a file, or reads them
"""

import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from serve_app.config.model_config import ConfigError
from serve_app.core.messages import Response
from serve_app.scheduling.job import Executor, Job, OpenStream
from serve_app.storage.node_cache import exclusive_lock

_POLL_S = 0.001


class RateLimitedExecutor:
    def __init__(
        self, inner: Executor, limiter: Any, device: str, available: Sequence[str], folder: Path
    ) -> None:
        """`limiter` is an instance group's, and `available` the setting rate_limit_resource."""
        self._inner = inner
        self.is_ready = inner.is_ready
        self._priority = max(1, limiter.priority)
        self._loaded = contextlib.ExitStack()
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
            digest = hashlib.sha256(each.name.encode()).hexdigest()[:16]
            self._resources.append(_Resource(folder / f"{digest}-{where}", each.count, total))
        for resource in self._resources:
            self._loaded.enter_context(resource.needed())
        self._last_s = 0.0

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        # With priority N it queues as if it had come N - 1 executions later, and gets fewer turns.
        turn = time.monotonic() + (self._priority - 1) * self._last_s
        with contextlib.ExitStack() as held:
            for resource in self._resources:
                held.enter_context(resource.held(turn))
            began = time.monotonic()
            try:
                return self._inner.execute(batch, open_stream)
            finally:
                self._last_s = time.monotonic() - began

    def close(self) -> None:
        self._loaded.close()


def _available(name: str, device: str, settings: Sequence[str]) -> int | None:
    """A count for one device wins over one for all."""
    counts = {}
    for text in settings:
        own_name, count, *own_device = text.split(":")
        if own_name == name:
            counts["".join(own_device)] = int(count)
    return counts.get(device, counts.get(""))


class _Resource:
    def __init__(self, folder: Path, count: int, total: int | None) -> None:
        """With no `total`, there is as much as the most demanding instance needs."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._count, self._total = folder, count, total

    @contextlib.contextmanager
    def needed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with exclusive_lock(self._folder / "guard"):
                stack.enter_context(self._entry("needs", self._count))
            yield

    @contextlib.contextmanager
    def held(self, turn: float) -> Iterator[None]:
        place = int(turn * 1e9)
        with contextlib.ExitStack() as holding:
            with contextlib.ExitStack() as waiting:
                with exclusive_lock(self._folder / "guard"):
                    waiting.enter_context(self._entry("waits", place))
                while not self._take(place, holding):
                    time.sleep(_POLL_S)
            yield

    def _take(self, place: int, holding: contextlib.ExitStack) -> bool:
        with exclusive_lock(self._folder / "guard"):
            entries = self._live_entries()
            total = max(entries["needs"], default=0) if self._total is None else self._total
            has_room = sum(entries["holds"]) + self._count <= max(total, self._count)
            if has_room and place <= min(entries["waits"], default=place):
                holding.enter_context(self._entry("holds", self._count))
                return True
        return False

    @contextlib.contextmanager
    def _entry(self, kind: str, number: int) -> Iterator[None]:
        path = self._folder / f"{kind}-{number}-{uuid.uuid4().hex}"
        with exclusive_lock(path):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def _live_entries(self) -> dict[str, list[int]]:
        """A file that is not locked was left by a process that has died."""
        entries: dict[str, list[int]] = {"needs": [], "holds": [], "waits": []}
        for name in set(os.listdir(self._folder)) - {"guard"}:
            kind, number, _ = name.split("-")
            with contextlib.suppress(FileNotFoundError), (self._folder / name).open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(file.name)
                except BlockingIOError:
                    entries[kind].append(int(number))
        return entries
