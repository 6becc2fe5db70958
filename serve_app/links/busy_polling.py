"""Keeps an event loop awake for a moment while frames follow one another closely.

A process that sleeps gives its core up. Waking that core, and filling its caches again, takes
longer than a small request does, and as much CPU time as the polling.
"""

import asyncio
import os
from time import monotonic

_EMPTY_TURN_S = 25e-6
"""A turn of the loop that is this short did no work."""


class BusyPoller:
    def __init__(self, loop: asyncio.AbstractEventLoop, period_us: int) -> None:
        self.period_s = period_us / 1e6
        self.idle_s = 0.0
        """The CPU time that has gone into polling, which is no load."""
        self._loop = loop
        self._last_frame_at = self._polled_at = self._deadline = 0.0
        self._last_was_sent = self._is_polling = False
        self._pays_off = {True: False, False: False}
        """After a frame was sent, and after one came: whether the next last came in time."""

    def note_frame(self, sent: bool) -> None:
        """Poll for one period, if that would have caught a frame the last time."""
        now = monotonic()
        self._pays_off[self._last_was_sent] = now - self._last_frame_at < self.period_s
        self._last_frame_at, self._last_was_sent = now, sent
        self._deadline = now + self.period_s if self._pays_off[sent] else 0
        if self._deadline and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        """While a callback is due, the loop checks its sockets without sleeping."""
        now = monotonic()
        if now - self._polled_at < _EMPTY_TURN_S:
            self.idle_s += now - self._polled_at
        self._polled_at = now
        self._is_polling = now < self._deadline
        if self._is_polling:
            os.sched_yield()  # Any process with real work gets the core.
            self._loop.call_soon(self._poll)
