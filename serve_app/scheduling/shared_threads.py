"""The threads of a pool, for those of its models that can run on any thread.

Quick executions take turns on one thread, since waking another would take longer than they do. Each
slow one gets a thread to itself while it lasts.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import TypeVar

from serve_app.scheduling.instance import Instance, Work
from serve_app.scheduling.shared_loop import new_instance

T = TypeVar("T")

_TURN_S = 0.002
"""After quick executions for this long, their answers go out."""
_LONGEST_WAIT_S = 0.01
"""What has waited this long behind an execution that was to be quick moves to other threads."""
_MOST_IDLE_THREADS = 64


class SharedThreads:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._quick_thread = new_instance()
        self._idle: list[Instance] = []
        self._waiting: deque[Work] = deque()
        self._finished: deque[Callable[[], None]] = deque()
        self._is_running = self._is_held_up = False
        self._timer: asyncio.TimerHandle | None = None

    def run_quick(self, work: Work) -> None:
        if self._is_held_up:
            self.run_slow(work)
            return
        self._waiting.append(work)
        if not self._is_running:
            self._start()
        else:
            self._limit_wait()

    def run_slow(self, work: Work) -> None:
        thread = self._idle.pop() if self._idle else Instance()
        thread.run(partial(self._run_then_idle, thread, work))

    def close(self) -> None:
        for thread in (self._quick_thread, *self._idle):
            thread.stop()

    def _start(self) -> None:
        self._is_running = True
        if len(self._waiting) > 1:
            self._limit_wait()
        self._quick_thread.run(self._run_waiting, is_quick=True)

    def _limit_wait(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_LONGEST_WAIT_S, self._move_to_other_threads)

    def _ran_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_running, self._is_held_up = None, False, False
        for callback in list(_take_each(self._finished)):
            callback()
        if self._waiting and not self._is_running:
            self._start()

    def _move_to_other_threads(self) -> None:
        self._is_held_up = True
        for work in _take_each(self._waiting):
            self.run_slow(work)
        for callback in _take_each(self._finished):
            callback()

    # These run on the threads.

    def _run_waiting(self) -> None:
        deadline = monotonic() + _TURN_S
        for work in _take_each(self._waiting):
            work()
            if monotonic() > deadline:
                break
        self._quick_thread.report(self._ran_waiting, may_run_loop=True)

    def _run_then_idle(self, thread: Instance, work: Work) -> None:
        work()
        if len(self._idle) < _MOST_IDLE_THREADS:
            self._idle.append(thread)
        else:
            thread.stop()

    def report(self, callback: Callable[[], None]) -> None:
        if self._quick_thread.is_this_thread:
            self._finished.append(callback)
        else:
            self._loop.call_soon_threadsafe(callback)


def _take_each(items: deque[T]) -> Iterator[T]:
    """Empty a deque from which another thread may be taking too."""
    while True:
        try:
            item = items.popleft()
        except IndexError:
            return
        yield item


class SharedInstance:
    """An instance of a model that has no thread of its own."""

    def __init__(self, threads: SharedThreads) -> None:
        self._threads = threads

    def run(self, work: Work, is_quick: bool = False) -> None:
        if is_quick:
            self._threads.run_quick(work)
        else:
            self._threads.run_slow(work)

    def report(self, callback: Callable[[], None], may_run_loop: bool) -> None:
        self._threads.report(callback)
