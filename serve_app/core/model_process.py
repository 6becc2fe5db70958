"""Makes a server's process look as Python models expect, which in Triton have one to themselves.

They expect an empty command line, and the main thread. Only that thread can set a signal handler,
and here it belongs to Ray or to the event loop. So `signal.signal` is replaced by a function that
has the main thread make the call.
"""

import contextlib
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any

from serve_app.core.log import logger

_WAKE = signal.SIGURG
"""Sent to the main thread, to run code there. Python has no other use for it."""
_MAIN_THREAD_ANSWERS_S = 10
_WAKE_PERIOD_S = 0.05
_set_handler = signal.signal
_calls: queue.SimpleQueue[tuple[Future[Any], int, Any]] = queue.SimpleQueue()


def clear_command_line() -> None:
    """Or a model's `argparse` would parse the server's flags."""
    sys.argv = [""]


def allow_signal_handlers(reserved: Collection[int] = ()) -> None:
    """Call this on the main thread. The `reserved` signals keep the handlers that they have."""

    def set_handler(number: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return _set_handler(number, handler)
        if number in reserved or number == _WAKE:
            return signal.getsignal(number)
        outcome: Future[Any] = Future()
        _calls.put((outcome, number, _Guarded(handler) if callable(handler) else handler))
        # A signal is missed if it comes just as the main thread begins to wait for a lock.
        deadline = time.monotonic() + _MAIN_THREAD_ANSWERS_S
        while not outcome.done() and time.monotonic() < deadline:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
            wait([outcome], _WAKE_PERIOD_S)
        before = outcome.result(0)
        return before.handler if isinstance(before, _Guarded) else before

    _set_handler(_WAKE, _make_calls)
    signal.signal = set_handler  # type: ignore[assignment]


def _make_calls(*_: object) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            outcome, number, handler = _calls.get_nowait()
            try:
                outcome.set_result(_set_handler(number, handler))
            except (OSError, TypeError, ValueError) as error:
                outcome.set_exception(error)


class _Guarded:
    """A model's handler. What it raises would otherwise end up in the server's own code."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler

    def __call__(self, *arguments: object) -> None:
        try:
            self.handler(*arguments)
        except Exception:
            logger.exception("a model's signal handler failed; the model does not get the error")
