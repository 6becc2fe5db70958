"""Triton's rate limiter: a batch starts only once it holds the resources that its group names.

The instances are in several processes of a node, so each resource is a folder of locked files.
The kernel frees a lock however its process ends.

    NAME-DEVICE/
        needs-COUNT-ID    locked while a model that needs COUNT is loaded
        holds-COUNT-ID    locked while it runs a batch
        waits-TIME-ID     locked while a batch waits; the earliest TIME goes first
        guard             locked while anyone adds a file, or reads them

Each file but the guard holds its model's name and version.

A model that waits for a call keeps its resources. If a batch that needs them holds that call up,
neither would ever finish, so the batch borrows them.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.config.model_config import ConfigError
from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.log import logger
from serve_app.core.messages import Request, Response
from serve_app.core.runtime_folder import runtime_folder
from serve_app.scheduling.job import Executor, Job, OpenStream
from serve_app.storage.node_cache import exclusive_lock

_POLL_S = 0.002
_DEADLOCK_CHECK_S = 1.0

FindCycle = Callable[[str, str, float], Awaitable[list[str]]]
"""Notes that one model has waited this long for another. Gives a cycle that this closes."""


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
        find_cycle: FindCycle,
    ) -> None:
        """`limiter` is an instance group's, and `available` the setting rate_limit_resource."""
        self._inner, self._label, self._find_cycle = inner, label, find_cycle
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

    async def acquire(self, queued: Collection[Request], batch: list[Job]) -> list[Job]:
        """`queued` is a live view of the requests that wait behind the batch."""
        try:
            await self._acquire(batch, queued)
        except OSError as error:
            logger.error("the rate limiter failed: %s", describe(error))
            raise RequestError(
                f"the rate limiter failed: {describe(error)}", Code.INTERNAL
            ) from None
        return batch

    async def _acquire(self, batch: list[Job], queued: Collection[Request]) -> None:
        # With priority N it queues as if it had come N - 1 executions later, and gets fewer turns.
        place = int((time.monotonic() + (self._priority - 1) * self._last_s) * 1e9)
        requests = [job.request for job in batch]
        with contextlib.ExitStack() as held:
            for resource in self._resources:
                with contextlib.ExitStack() as waiting:
                    resource.add_entry("waits", place, waiting)
                    await self._wait_for(resource, place, requests, queued, held)
            self._held[batch[0]] = held.pop_all()

    async def _wait_for(
        self,
        resource: "_Resource",
        place: int,
        requests: list[Request],
        queued: Collection[Request],
        held: contextlib.ExitStack,
    ) -> None:
        began = checked = time.monotonic()
        while blockers := resource.take(place, held):
            callers = {label for each in (*requests, *queued) for label in each.callers}
            may_borrow = any(each.kind == "holds" and each.model in callers for each in blockers)
            if not may_borrow and time.monotonic() - checked > _DEADLOCK_CHECK_S:
                may_borrow = await self._is_deadlock(blockers, time.monotonic() - began)
                checked = time.monotonic()
            if may_borrow:
                resource.add_entry("holds", resource.count, held)
                return
            await asyncio.sleep(_POLL_S)

    async def _is_deadlock(self, blockers: Iterable["_Entry"], waited_s: float) -> bool:
        """Whether one of these waits for this model, by way of other models."""
        for model in {each.model for each in blockers} - {self._label}:
            if await self._find_cycle(self._label, model, waited_s):
                return True
        return False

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


class _Entry(NamedTuple):
    kind: str
    number: int
    model: str


class _Resource:
    def __init__(self, folder: Path, label: str, count: int, total: int | None) -> None:
        """With no `total`, there is as much as the most demanding model needs."""
        self.count = count
        self._folder, self._label, self._total = folder, label, total

    def add_entry(self, kind: str, number: int, until: contextlib.ExitStack) -> None:
        with self._guard():
            until.enter_context(self._entry(kind, number))

    def take(self, place: int, until: contextlib.ExitStack) -> list[_Entry]:
        """Take the resource, or else give those who hold it or come first."""
        with self._guard():
            entries = list(self._live_entries())
            needs = [each.number for each in entries if each.kind == "needs"]
            holders = [each for each in entries if each.kind == "holds"]
            earlier = [each for each in entries if each.kind == "waits" and each.number < place]
            total = max([self.count, *needs]) if self._total is None else self._total
            if earlier or sum(each.number for each in holders) + self.count > total:
                return holders + earlier
            until.enter_context(self._entry("holds", self.count))
            return []

    def _guard(self) -> contextlib.AbstractContextManager[int]:
        if not self._folder.is_dir():  # Also when the temporary folder has been cleaned.
            runtime_folder()
            self._folder.mkdir(parents=True, exist_ok=True)
        return exclusive_lock(self._folder / "guard")

    @contextlib.contextmanager
    def _entry(self, kind: str, number: int) -> Iterator[None]:
        path = self._folder / f"{kind}-{number}-{uuid.uuid4().hex}"
        path.write_bytes(os.fsencode(self._label))
        with exclusive_lock(path):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def _live_entries(self) -> Iterator[_Entry]:
        """A file that is not locked was left by a process that has died."""
        for name in set(os.listdir(self._folder)) - {"guard"}:
            kind, number, *_ = name.split("-")
            with contextlib.suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(file.name)
                except BlockingIOError:
                    yield _Entry(kind, int(number), os.fsdecode(file.read()))
