"""Ends a replica whose model is stuck, since nothing else can stop a thread. Serve replaces it."""

import asyncio
import faulthandler
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from serve_app.core.messages import Response
from serve_app.core.tasks import spawn
from serve_app.scheduling.job import Executor, Job, OpenStream

_STANDARD_ERROR = 2
_ANSWERS_LEAVE_S = 0.3
_MARGIN_S, _PERIOD_S = 3, 0.5


def exit_soon(log_threads: bool) -> None:
    """Exit once the answers that are on their way have left."""
    if log_threads:
        faulthandler.dump_traceback(_STANDARD_ERROR)
    asyncio.get_running_loop().call_later(_ANSWERS_LEAVE_S, os._exit, 1)


class Watchdog:
    """Exits if the event loop stops during an execution that has a timeout.

    The loop enforces that timeout, unless the stuck model holds the GIL. This timer needs no GIL.
    """

    def __init__(self) -> None:
        self._running = Counter[float]()
        """The executions, by their timeouts."""
        self._lock = threading.Lock()
        self._feeding: asyncio.Task[None] | None = None

    def watch_always(self, timeout_s: float) -> None:
        """For a model that has the process to itself. It costs its executions nothing."""
        self._feeding = self._feeding or spawn(self._feed())
        self._count(timeout_s, +1)

    def watch(self, executor: Executor, timeout_s: float) -> Executor:
        """For a model whose neighbours may hold the GIL for as long as they like."""
        self._feeding = self._feeding or spawn(self._feed())
        return _WatchedExecutor(executor, partial(self._count, timeout_s))

    async def _feed(self) -> None:
        while True:
            with self._lock:
                self._set_timer()
            await asyncio.sleep(_PERIOD_S)

    def _count(self, timeout_s: float, change: int) -> None:
        with self._lock:
            before = min(self._running, default=0)
            self._running += Counter({timeout_s: change})
            if min(self._running, default=0) != before:
                self._set_timer()

    def _set_timer(self) -> None:
        if self._running:
            limit_s = min(self._running) + _MARGIN_S
            faulthandler.dump_traceback_later(limit_s, file=_STANDARD_ERROR, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()


class _WatchedExecutor:
    def __init__(self, inner: Executor, count: Callable[[int], None]) -> None:
        self._inner, self._count = inner, count

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        self._count(+1)
        try:
            return self._inner.execute(batch, open_stream)
        finally:
            self._count(-1)

    def is_ready(self) -> bool:
        return self._inner.is_ready()
