"""Background tasks, and waiting for a change of state."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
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


def spawn_guarded(
    work: Coroutine[Any, Any, None], on_error: Callable[[Exception], None]
) -> asyncio.Task[None]:
    """Like `spawn`, but an exception goes to `on_error` and not to the log."""

    async def guarded() -> None:
        try:
            await work
        except Exception as error:
            on_error(error)

    task = spawn(guarded())
    task.add_done_callback(lambda _: work.close())  # In case it never began.
    return task


async def on_loop(loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> T:
    """Await work on another thread's event loop. A cancellation is passed on."""

    async def run() -> T:
        return await work

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception() is not None:
        logger.error("a background task failed", exc_info=task.exception())


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """A done callback that keeps asyncio from logging an exception which nobody awaited."""
    if not future.cancelled():
        future.exception()


class Tasks:
    """The background tasks of one owner, which can cancel them together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._keep(spawn(work))

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task whose result or exception the caller awaits."""
        task = asyncio.create_task(work, context=contextvars.Context())
        task.add_done_callback(mark_retrieved)
        self._keep(task)
        return task

    def _keep(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel_now(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def cancel(self) -> None:
        """Cancel them, and wait until they have ended."""
        self.cancel_now()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class Notifier:
    """Wakes the coroutines that wait for some state to change. With none, it costs nothing."""

    def __init__(self) -> None:
        self._next: asyncio.Event | None = None

    def notify(self) -> None:
        if self._next is not None:
            self._next.set()
            self._next = None

    def next_change(self) -> asyncio.Event:
        """An event that the first `notify` from now on sets."""
        self._next = self._next or asyncio.Event()
        return self._next

    async def wait_until(self, holds: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until a condition holds, checking it at each change. Gives False on a timeout."""
        try:
            async with asyncio.timeout(timeout_s):
                while not holds():
                    await self.next_change().wait()
        except TimeoutError:
            return False
        return True
