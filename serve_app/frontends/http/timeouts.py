"""Timeouts for clients that keep a connection waiting, without a timer for each request."""

import socket
import sys
from typing import Any, Literal

from serve_app.config.settings import Settings

Phase = Literal["idle", "receiving", "working"]

ENOUGH_BYTES = 16 * 1024
"""What a client must send, if not the rest of its request, within each `client_timeout_secs`."""


class StallTimer:
    """Finds a stalled connection by comparing its progress from one check to the next."""

    __slots__ = ("_phase", "_since", "moved")

    def __init__(self) -> None:
        self.moved = ENOUGH_BYTES
        """Bytes of progress since the last check that found enough."""
        self._phase: Phase = "idle"
        self._since = 0.0

    def is_too_slow(self, phase: Phase, now: float, settings: Settings) -> bool:
        if self.moved >= ENOUGH_BYTES or phase != self._phase:
            self.moved, self._phase, self._since = 0, phase, now
        limit = settings.idle_timeout_secs if phase == "idle" else settings.client_timeout_secs
        return phase != "working" and now - self._since >= limit


def time_out_readers(listener: Any, settings: Settings) -> None:
    """Have the kernel, which alone sees it, drop this listener's clients that stop reading."""
    if sys.platform == "linux":
        milliseconds = min(2**31 - 1, max(1, round(1000 * settings.client_timeout_secs)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
