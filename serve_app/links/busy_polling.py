"""Keeps an event loop awake for a moment while frames follow one another closely.

A process that sleeps gives its core up. On some machines, waking that core and filling its caches
again takes longer than a small request does. On others it is quick, and polling only burns CPU
time. So a process tries both ways now and then, and polls only if that shortens its waits.
"""

import asyncio
import os
import random
from collections import defaultdict
from statistics import median
from time import monotonic

_EMPTY_TURN_S = 25e-6
"""A turn of the loop that is this short did no work."""
_TRIAL_PERIOD_S = 10
_BLOCKS, _WAITS_IN_A_BLOCK = 24, 24
_LEAST_GAIN = 0.07
_random = random.Random()  # Models seed the shared one.


class _Trial:
    """Times waits in blocks, with and without polling.

    Their order is random, or it could keep step with the trial of the process at the other end.
    """

    def __init__(self) -> None:
        self._blocks = _random.sample([True, False] * (_BLOCKS // 2), _BLOCKS)
        self._waits: defaultdict[tuple[bool, bool], list[float]] = defaultdict(list)
        self._count = 0

    @property
    def polls(self) -> bool:
        return self._blocks[self._count // _WAITS_IN_A_BLOCK]

    @property
    def is_over(self) -> bool:
        return self._count == _BLOCKS * _WAITS_IN_A_BLOCK

    def note_wait(self, after_sending: bool, seconds: float) -> None:
        self._waits[self.polls, after_sending].append(seconds)
        self._count += 1

    def shows_gain(self) -> bool:
        kinds = [x for x in (True, False) if self._waits[True, x] and self._waits[False, x]]
        polling_s = sum(median(self._waits[True, kind]) for kind in kinds)
        sleeping_s = sum(median(self._waits[False, kind]) for kind in kinds)
        return polling_s < sleeping_s * (1 - _LEAST_GAIN)


class BusyPoller:
    def __init__(self, loop: asyncio.AbstractEventLoop, period_us: int) -> None:
        self.period_s = period_us / 1e6
        self.idle_s = 0.0
        """The CPU time that has gone into polling, which is no load."""
        self._loop = loop
        self._last_frame_at = self._polled_at = self._deadline = self._next_trial_at = 0.0
        self._last_was_sent = self._is_polling = self._pays_off = False
        self._was_short = [False, False]
        """After a frame came, and after one was sent: whether the next last came in time."""
        self._trial: _Trial | None = None

    def note_frame(self, sent: bool) -> None:
        """Poll for one period, if that pays off and would have caught a frame the last time."""
        now, last = monotonic(), self._last_was_sent
        waited_s = now - self._last_frame_at
        if now > self._next_trial_at and self._was_short[last]:
            self._go_on_with_trial(waited_s, now)
        self._was_short[last] = waited_s < self.period_s
        self._last_frame_at, self._last_was_sent = now, sent
        self._deadline = now + self.period_s if self._pays_off and self._was_short[sent] else 0
        if self._deadline and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _go_on_with_trial(self, waited_s: float, now: float) -> None:
        if self._trial is None:
            self._trial = _Trial()
        else:
            self._trial.note_wait(self._last_was_sent, waited_s)
        if self._trial.is_over:
            self._pays_off = self._trial.shows_gain()
            self._trial, self._next_trial_at = None, now + _TRIAL_PERIOD_S
        else:
            self._pays_off = self._trial.polls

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
