"""An event loop on a thread of its own, for a model's coroutines."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


class ModelLoop:
    """The event loop of a model's coroutines. It also runs between executions, for their tasks."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Schedule a coroutine on the loop's thread, with the caller's context variables."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=_run_forever, args=[self._loop], name="model", daemon=True
                ).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def result(self, value: Any) -> Any:
        """The value that a model's method returned, awaited first if it is a coroutine."""
        return self.start(value).result() if asyncio.iscoroutine(value) else value

    def stop(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
            loop.close()
            return
        except (SystemExit, KeyboardInterrupt):
            continue  # The task that raised it also has it as its result.
