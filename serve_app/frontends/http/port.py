"""What the connections of one HTTP port share."""

from msgspec.structs import replace

from serve_app.config.settings import Settings
from serve_app.core.tasks import Notifier
from serve_app.frontends.http.exchange import Exchange

LARGE_BODY_BYTES = 64 * 1024
"""From this size on, a body gets a buffer of its own, and may be refused for want of room."""
NO_ROOM = "too many bytes are on their way to and from clients (http_max_bytes_in_flight)"
_READ_BYTES = 64 * 1024
_CACHED_HEADS, _CACHED_HEAD_BYTES = 512, 4096


class Port:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keeps_header_case = bool(settings.http_header_forward_pattern)
        self.scratch = memoryview(bytearray(_READ_BYTES))
        """One buffer serves all connections, since each read is parsed before the next begins."""
        self.parsed_heads: dict[bytes, tuple[int, Exchange]] = {}
        """Heads that were parsed before, each with the length of its body."""
        self.in_flight = 0
        """The bytes of bodies that are partly received, and of answers that are partly sent."""
        self.connection_closed = Notifier()

    def remember(self, head: bytes, exchange: Exchange) -> None:
        if exchange.keep_alive and len(head) < _CACHED_HEAD_BYTES:
            if len(self.parsed_heads) >= _CACHED_HEADS:
                self.parsed_heads.clear()
            blank = replace(exchange, connection=None, body=b"")
            self.parsed_heads[head] = len(exchange.body), blank

    def has_room(self, more: int, own: int) -> bool:
        """Whether `more` bytes fit. They always do if only the caller's `own` are in flight."""
        limit = self.settings.http_max_bytes_in_flight
        return self.in_flight + more <= limit or self.in_flight == own
