"""Keeps the decoding and encoding of large messages off the event loop.

A codec is first called on the loop. If it finds much to do, it calls `leave_loop`, and its caller
starts it again on the codec thread. There it works in chunks, because a call into C holds the GIL,
and so the loop, until it returns. There is one such thread, which bounds the memory in use.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

LARGE_BYTES = 512 * 1024
"""Above this size, JSON or protobuf is handled on the codec thread."""
MANY_VALUES = 32 * 1024
"""Above this count, so are values that each become a Python object."""
CHUNK_BYTES = 64 * 1024
CHUNK_VALUES = 8 * 1024
MAX_MEMBERS = 100_000
"""The most parameters, tensors and other fields in a large message. They are held all at once."""

_thread = ThreadPoolExecutor(1, "codec")
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class LargeWork(Exception):
    """Tells a codec's caller to call it again through `in_thread`."""


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def leave_loop() -> None:
    if on_event_loop():
        raise LargeWork


async def run(codec: Callable[..., T], *args: Any) -> T:
    """Call a codec here or, if it has much to do, on the codec thread."""
    try:
        return codec(*args)
    except LargeWork:
        pass
    return await in_thread(codec, *args)


async def in_thread(codec: Callable[..., T], *args: Any) -> T:
    """Call a codec on the codec thread. Cancelling this stops it at its next chunk."""
    abandoned = threading.Event()

    def call() -> T:
        _abandoned.set(abandoned)
        return codec(*args)

    try:
        return await asyncio.get_running_loop().run_in_executor(_thread, call)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise asyncio.CancelledError


def chunks(values: Any, size: int = 0) -> Iterator[Any]:
    """Consecutive slices of a sequence, by default of `CHUNK_VALUES` items."""
    size = size or CHUNK_VALUES
    for start in range(0, len(values), size):
        stop_if_abandoned()
        yield values[start : start + size]
