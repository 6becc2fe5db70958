"""Flow control for the responses that a model sends by itself."""

import threading
import time
from collections import deque
from collections.abc import Callable

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import byte_size

WINDOW_BYTES = 4 * 2**20
"""How far a model may run ahead of the reader of one request's responses."""
WIDE_WINDOW_BYTES = 64 * 2**20
"""The window where waiting would hold up others: siblings, or any who need its thread."""
STALL_S = 120
SHARED_STALL_S = 1
"""How long a reader may read nothing while its sender holds up other requests."""
_RECHECK_S = 0.1
_RESPONSE_OVERHEAD_BYTES = 1024


class ResponseStream:
    """A request's responses, sent from any thread. Senders wait if the reader is behind."""

    def __init__(
        self,
        request: Request,
        deliver: Callable[[Response], object],
        has_siblings: Callable[[], bool],
        holds_up_others: Callable[[], bool],
    ) -> None:
        """`deliver` gets the responses in order. All three functions are thread-safe.

        `holds_up_others` tells whether other requests would wait if the calling thread did.
        """
        self._has_siblings = has_siblings
        self._holds_up_others = holds_up_others
        self._request = request
        self._deliver = deliver
        self._changed = threading.Condition()
        self._unread: deque[int] = deque()
        self._unread_bytes = 0
        self._progress_at = 0.0  # When the reader last read, or had nothing to read.
        self._finished = False
        self._waited_s = 0.0
        self._waiting_since: float | None = None

    def send(self, response: Response) -> None:
        with self._changed:
            if not response.final:
                if not self._has_room() and (cause := self._wait_for_room()):
                    self._request.cancelled = True
                    response = failure(cause, Code.CANCELLED)
                elif self._request.cancelled:
                    return
                else:
                    if not self._unread:
                        self._progress_at = time.monotonic()
                    size = _RESPONSE_OVERHEAD_BYTES + sum(map(byte_size, response.outputs.values()))
                    self._unread.append(size)
                    self._unread_bytes += size
            if not self._finished:
                self._finished = response.final
                self._deliver(response)

    def _wait_for_room(self) -> str | None:
        """Gives the cause, if the reader is given up on."""
        began = self._waiting_since = time.monotonic()
        try:
            while not self._has_room():
                now = time.monotonic()
                if now - began >= STALL_S:
                    return f"the responses were not read for {STALL_S} s"
                is_full = self._unread_bytes >= WIDE_WINDOW_BYTES
                if (
                    is_full
                    and now - self._progress_at >= SHARED_STALL_S
                    and self._holds_up_others()
                ):
                    return (
                        f"{WIDE_WINDOW_BYTES >> 20} MiB of responses were not read for "
                        f"{SHARED_STALL_S} s, while the model had other requests to serve"
                    )
                self._changed.wait(_RECHECK_S)
            return None
        finally:
            self._waited_s += time.monotonic() - began
            self._waiting_since = None

    @property
    def waited_s(self) -> float:
        """How long senders have waited for the reader."""
        with self._changed:
            since = self._waiting_since
            return self._waited_s + (time.monotonic() - since if since else 0)

    def _has_room(self) -> bool:
        # Two responses may always be on their way, so that large ones overlap too.
        if len(self._unread) < 2 or self._unread_bytes < WINDOW_BYTES:
            return True
        if self._request.cancelled or self._finished:
            return True
        is_wide = self._has_siblings() or self._holds_up_others()
        return is_wide and self._unread_bytes < WIDE_WINDOW_BYTES

    def acknowledge(self) -> None:
        with self._changed:
            if self._unread:
                self._unread_bytes -= self._unread.popleft()
            self._progress_at = time.monotonic()
            self._changed.notify_all()

    def wake(self) -> None:
        """Wake waiting senders. Call this when the request is cancelled."""
        with self._changed:
            self._changed.notify_all()
