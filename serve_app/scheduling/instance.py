"""A thread that runs a model, so that the event loop's callbacks never do."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Protocol, TypeAlias

from serve_app.core.messages import Respond, Response

Work: TypeAlias = Callable[[], object]

_thread = threading.local()


class Worker(Protocol):
    """What a scheduler needs of an instance, whether that has a thread or shares one."""

    def run(self, work: Work, is_quick: bool = False) -> None: ...

    def report(self, callback: Callable[[], None], may_run_loop: bool) -> None: ...


class Instance:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="instance", daemon=True).start()

    def run(self, work: Work | None, is_quick: bool = False) -> None:
        """Queue work. It `is_quick` if the event loop could well wait for it. None is the end."""
        self._work.put(work)

    def stop(self) -> None:
        self.run(None)

    @property
    def is_this_thread(self) -> bool:
        return getattr(_thread, "instance", None) is self

    # These run on the instance's thread.

    def _serve(self) -> None:
        _thread.instance = self
        while (work := self._next_work()) is not None:
            work()
            del work  # It holds the last batch's tensors.

    def _next_work(self) -> Work | None:
        return self._work.get()

    def report(self, callback: Callable[[], None], may_run_loop: bool) -> None:
        """End a piece of work with a callback on the event loop."""
        self._loop.call_soon_threadsafe(callback)

    def wait_for_response(self, start: Callable[[Respond], None]) -> Response:
        return _block_until_response(start)


def on_instance_thread() -> bool:
    return hasattr(_thread, "instance")


def wait_for_response(start: Callable[[Respond], None]) -> Response:
    """Start a request from any of a model's threads, and wait for its one response."""
    instance: Instance | None = getattr(_thread, "instance", None)
    return instance.wait_for_response(start) if instance else _block_until_response(start)


def _block_until_response(start: Callable[[Respond], None]) -> Response:
    arrived: queue.SimpleQueue[Response] = queue.SimpleQueue()
    start(arrived.put)
    return arrived.get()
