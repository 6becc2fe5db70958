"""What the connections of one HTTP port share."""

from msgspec.structs import replace

from serve_app.config.settings import Settings
from serve_app.frontends.http.exchange import Exchange
from serve_app.frontends.port import Port

LARGE_BODY_BYTES = 64 * 1024
"""From this size on, a body gets a buffer of its own, and may be refused for want of room."""
NO_ROOM = "too many bytes are on their way to and from clients (http_max_bytes_in_flight)"
_READ_BYTES = 64 * 1024
_CACHED_HEADS, _CACHED_HEAD_BYTES = 512, 4096


class HttpPort(Port):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, settings.http_max_bytes_in_flight, _READ_BYTES)
        self.keeps_header_case = bool(settings.http_header_forward_pattern)
        self.parsed_heads: dict[bytes, tuple[int, Exchange]] = {}
        """Heads that were parsed before, each with the length of its body."""

    def remember(self, head: bytes, exchange: Exchange) -> None:
        if exchange.keep_alive and len(head) < _CACHED_HEAD_BYTES:
            if len(self.parsed_heads) >= _CACHED_HEADS:
                self.parsed_heads.clear()
            blank = replace(exchange, connection=None, body=b"")
            self.parsed_heads[head] = len(exchange.body), blank
