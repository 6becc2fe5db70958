"""Background tasks."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

from serve_app.log import logger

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
