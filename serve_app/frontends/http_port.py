"""What the connections of one HTTP port share, and the limits on each."""

from typing import Literal

from msgspec.structs import replace

from serve_app.frontends.http_exchange import Exchange
from serve_app.settings import Settings

Phase = Literal["idle", "receiving", "working", "sending"]

ENOUGH_BYTES = 16 * 1024
"""What a client must send, if not the rest of its request, within each `client_timeout_secs`."""
_READ_BYTES = 64 * 1024
_KNOWN_HEADS, _KNOWN_HEAD_BYTES = 512, 4096


class Port:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keeps_spellings = bool(settings.http_header_forward_pattern)
        self.scratch = memoryview(bytearray(_READ_BYTES))
        """Each read is parsed before the next begins."""
        self.known_heads: dict[bytes, tuple[int, Exchange]] = {}
        """Heads that were parsed before, each with the length of its body."""
        self.in_flight = 0
        """The bytes of bodies that are partly received, and of answers that are partly sent."""

    def remember(self, head: bytes, exchange: Exchange) -> None:
        if exchange.keep_alive and len(head) < _KNOWN_HEAD_BYTES:
            if len(self.known_heads) >= _KNOWN_HEADS:
                self.known_heads.clear()
            blank = replace(exchange, connection=None, body=b"")
            self.known_heads[head] = len(exchange.body), blank

    def has_room(self, more: int, own: int) -> bool:
        """A body that has the port to itself always fits."""
        limit = self.settings.http_max_bytes_in_flight
        return self.in_flight + more <= limit or self.in_flight == own


class Pace:
    """Tells from a look now and then whether a client has kept a connection waiting too long."""

    __slots__ = ("_phase", "_since", "_unsent", "moved")

    def __init__(self) -> None:
        self.moved = ENOUGH_BYTES
        """Bytes of progress since the last look that found enough."""
        self._phase: Phase = "idle"
        self._since, self._unsent = 0.0, 0

    def is_too_slow(self, phase: Phase, unsent: int, now: float, settings: Settings) -> bool:
        if self.moved >= ENOUGH_BYTES or (phase, unsent) != (self._phase, self._unsent):
            self.moved, self._phase, self._unsent, self._since = 0, phase, unsent, now
        limit = settings.idle_timeout_secs if phase == "idle" else settings.client_timeout_secs
        return phase != "working" and now - self._since >= limit
