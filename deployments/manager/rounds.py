"""Work that concerns every process, done once for all who ask for it at about the same time.

In a large cluster both the cost of such work and the number who ask grow with the processes.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sized
from typing import Generic, TypeVar

from serve_app.core.tasks import Tasks

T = TypeVar("T")


class Rounds(Generic[T]):
    def __init__(self, work: Callable[[], Awaitable[T]], processes: Sized, pause_s: float) -> None:
        """Rounds start at least `pause_s` apart for each of the `processes`."""
        self._work = work
        self._processes = processes
        self._pause_s = pause_s
        self._began = 0.0
        self._next: asyncio.Task[T] | None = None
        self._tasks = Tasks()

    async def next(self) -> T:
        """The result of a round that starts after this call."""
        self._next = self._next or self._tasks.start(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> T:
        due = self._began + self._pause_s * len(self._processes)
        await asyncio.sleep(max(0, due - time.monotonic()))
        self._next, self._began = None, time.monotonic()
        return await self._work()
