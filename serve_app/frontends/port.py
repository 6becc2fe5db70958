"""What the connections of one port share."""

from serve_app.config.settings import Settings
from serve_app.core.tasks import Notifier

PROGRESS_BYTES = 16 * 1024
"""What a client must send, if not the rest of its request, within each `client_timeout_secs`."""


class Port:
    def __init__(self, settings: Settings, max_in_flight: int, read_bytes: int) -> None:
        self.settings = settings
        self.scratch = memoryview(bytearray(read_bytes))
        """One buffer serves all connections, since each read is parsed before the next begins."""
        self.in_flight = 0
        """The bytes of requests that are partly received, and of answers that are partly sent."""
        self._max_in_flight = max_in_flight
        self.connection_closed = Notifier()

    def has_room(self, more: int, own: int) -> bool:
        """Whether `more` bytes fit. They always do if only the caller's `own` are in flight."""
        return self.in_flight + more <= self._max_in_flight or self.in_flight == own
