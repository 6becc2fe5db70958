"""An event loop that a model's own thread runs between quick executions.

Handing a request from the loop's thread to an instance, and its response back, wakes a thread each
way, which takes longer than a quick model does. So the instance runs the loop itself, and leaves it
only to execute. A backup thread runs the loop whenever the instance stays away, so that a slow
model holds up no cancellation, health check or other request for more than some milliseconds.

In a pool, the instance that has the loop leaves it to whichever instance gets quick work next.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

import uvloop

from serve_app.core.messages import Respond, Response
from serve_app.core.offload import on_event_loop
from serve_app.scheduling.instance import Instance, Work

T = TypeVar("T")

_LONGEST_ABSENCE_S = 0.01
"""The backup looks this often, and takes over a loop that has been left for this long."""


class SharedLoop(uvloop.Loop):
    """It runs from the moment that it is made, until the process ends."""

    def __init__(self) -> None:
        super().__init__()
        self.before_leaving: Callable[[], None] = lambda: None
        """Called on the loop before the instance leaves it, to send what must not wait."""
        self._turn = threading.Lock()  # Held by the thread that runs the loop.
        self._claim = threading.Lock()  # Held by the one instance that has the turn, or awaits it.
        self._handovers: list[tuple[queue.SimpleQueue[Any], object]] = []
        self._returns_soon = False
        self._borrower: int | None = None  # The instance's thread id, while it has the turn.
        self._instance_is_waiting = self._backup_is_watching = False
        self._backup_is_needed = True
        self._left_at = 0.0
        self._wake_backup = threading.Event()
        self._wake_backup.set()
        threading.Thread(target=self._back_up, name="loop", daemon=True).start()

    def call_soon_threadsafe(  # type: ignore[override]
        self,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.Handle:
        if self._borrower == get_ident():
            return self.call_soon(callback, *args, context=context)
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        if not self._turn.locked():
            self._call_backup()
        return handle

    # An instance's thread.

    @property
    def is_borrowed_here(self) -> bool:
        return self._borrower == get_ident()

    def borrow(self) -> bool:
        """Take the turn, from the backup if it has it. Gives False if another instance has it."""
        if not self._claim.acquire(blocking=False):
            return False
        if not self._turn.acquire(blocking=False):
            self._instance_is_waiting = True
            super().call_soon_threadsafe(self.stop)
            self._turn.acquire()
            self._instance_is_waiting = False
        self._borrower = get_ident()
        return True

    def hand_over(self, inbox: queue.SimpleQueue[T], item: T, is_quick: bool) -> None:
        """Leave the loop after this turn, and only then wake the instance that awaits `item`."""
        if not self._handovers:
            self.call_soon(self.before_leaving)
            self.stop()
        self._handovers.append((inbox, item))
        self._returns_soon |= is_quick

    def run_until_handover(self, own_inbox: queue.SimpleQueue[Any]) -> None:
        while not self._handovers and own_inbox.empty():
            self.run_forever()
        self.leave()

    def leave(self) -> None:
        handovers, self._handovers = self._handovers, []
        returns_soon, self._returns_soon = self._returns_soon, False
        self._borrower, self._left_at = None, monotonic()
        self._turn.release()
        self._claim.release()
        if not returns_soon:
            self._call_backup()
        elif not self._backup_is_watching:
            self._wake_backup.set()
        for inbox, item in handovers:
            inbox.put(item)

    # The backup's thread.

    def _call_backup(self) -> None:
        self._backup_is_needed = True
        self._wake_backup.set()

    def _back_up(self) -> None:
        while True:
            self._wake_backup.wait(_LONGEST_ABSENCE_S if self._backup_is_watching else None)
            self._wake_backup.clear()
            if not self._backup_is_needed and monotonic() - self._left_at < _LONGEST_ABSENCE_S:
                self._backup_is_watching = True
                continue
            # If the instance has the turn, it is idle, and says when it next leaves.
            self._backup_is_needed = self._backup_is_watching = False
            if self._turn.acquire(blocking=False):
                while not self._instance_is_waiting:
                    self.run_forever()
                self._turn.release()


class LoopInstance(Instance):
    """An instance that may run a `SharedLoop`."""

    def __init__(self, loop: SharedLoop) -> None:
        self._shared = loop
        self._is_quick = False
        super().__init__()

    def run(self, work: Work | None, is_quick: bool = False) -> None:
        self._is_quick = is_quick
        if self._shared.is_borrowed_here and (is_quick or self.is_this_thread):
            self._shared.hand_over(self._work, work, is_quick)
        else:
            self._work.put(work)

    def report(self, callback: Callable[[], None], may_run_loop: bool) -> None:
        if self._is_quick and may_run_loop:
            self._shared.borrow()
        self._shared.call_soon_threadsafe(callback)

    def _next_work(self) -> Work | None:
        if self._shared.is_borrowed_here:
            self._shared.run_until_handover(self._work)
        return self._work.get()

    def wait_for_response(self, start: Callable[[Respond], None]) -> Response:
        # A thread cannot run two loops, and the model may be running one of its own.
        if on_event_loop() or not self._shared.borrow():
            return super().wait_for_response(start)
        arrived: queue.SimpleQueue[Response] = queue.SimpleQueue()

        def respond(response: Response) -> None:
            if self._shared.is_borrowed_here:
                # Most models go straight on to their next call.
                self._shared.hand_over(arrived, response, is_quick=True)
            else:
                arrived.put(response)

        try:
            start(respond)
        except BaseException:
            self._shared.leave()
            raise
        self._shared.run_until_handover(arrived)
        return arrived.get()


def new_instance() -> Instance:
    """An instance that takes turns at the running loop, if the loop allows that."""
    loop = asyncio.get_running_loop()
    return LoopInstance(loop) if isinstance(loop, SharedLoop) else Instance()
