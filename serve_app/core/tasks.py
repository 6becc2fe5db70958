"""Background tasks."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from serve_app.core.log import logger

T = TypeVar("T")

_running: set[asyncio.Task[None]] = set()  # The event loop itself holds tasks only weakly.


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that outlives its caller, and so inherits none of its context."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception() is not None:
        logger.error("a background task failed", exc_info=task.exception())


class Tasks:
    """Those of one owner, which can end them together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._keep(spawn(work))

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For a task whose outcome is awaited."""
        task = asyncio.create_task(work, context=contextvars.Context())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Or it is logged.
        self._keep(task)
        return task

    def _keep(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
