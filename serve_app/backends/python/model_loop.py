"""The event loop of a model whose methods are coroutines."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


class ModelLoop:
    """It runs between executions too, for the tasks that they leave behind."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """The coroutine gets the caller's context."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run, args=[self._loop], name="model", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def result(self, value: Any) -> Any:
        """What a method returned, or what that gives if it is a coroutine."""
        return self.start(value).result() if asyncio.iscoroutine(value) else value

    def stop(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
            return
        except (SystemExit, KeyboardInterrupt):  # From a task, which has it as its result too.
            continue
