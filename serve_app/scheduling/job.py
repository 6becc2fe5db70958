"""A request inside a replica, and the way out for responses that a model sends by itself."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Respond, Response, failure
from serve_app.core.tensors import byte_size

WINDOW_BYTES = 4 * 2**20
"""How far a model may run ahead of the reader of one request's responses."""
SIBLINGS_WINDOW_BYTES = 64 * 2**20
"""The larger window for a request with siblings in the replica, which may be read first."""
STALL_S = 120
_RESPONSE_OVERHEAD_BYTES = 1024


class Job(msgspec.Struct, eq=False):
    request: Request
    respond: Respond
    arrived: float
    started: float = 0
    stages: tuple[float, float, float] | None = None
    """The seconds for inputs, model and outputs, if an execution returned its response."""
    rows: int = 1
    nbytes: int = 0
    shape: Hashable = None
    """Equal for jobs that can share a batch."""
    rank: tuple[int, bool] = (0, False)
    """The priority level, and whether a timeout sent the job to the back of it."""
    skipped: bool = False
    """Whether padding left it out of a batch that was due. It then waits no longer."""
    slot: int = 0
    """Its sequence's place in a batch."""
    timer: asyncio.TimerHandle | None = None
    on_release: "Callable[[Job, Response | None], None] | None" = None
    """Called when the job leaves the scheduler, which a stream's responses may outlast."""
    stream: "ResponseStream | None" = None
    reader_wait_s: float = 0
    """How long its response stream had waited for the reader, at the last check."""
    timed_out: bool = False
    """Its execution has passed the timeout, and its client has been told."""
    reschedule: bool = False
    """Set by a model that wants the request in a later batch too."""


Send: TypeAlias = Callable[[Response], None]
OpenStream: TypeAlias = Callable[[Job], Send]
"""Returns the `send` of a job's response stream. Any thread may call both."""


class ResponseStream:
    """A request's responses, sent from any thread. Senders wait if the reader is behind."""

    def __init__(
        self,
        request: Request,
        deliver: Callable[[Response], object],
        has_siblings: Callable[[], bool],
    ) -> None:
        """`deliver` gets the responses in order. Both functions are thread-safe."""
        self._has_siblings = has_siblings
        self._request = request
        self._deliver = deliver
        self._changed = threading.Condition()
        self._unread: deque[int] = deque()
        self._unread_bytes = 0
        self._finished = False
        self._waited_s = 0.0
        self._waiting_since: float | None = None

    def send(self, response: Response) -> None:
        with self._changed:
            if not response.final:
                if not (self._has_room() or self._wait_for_room()):
                    self._request.cancelled = True
                    message = f"the responses were not read for {STALL_S} s"
                    response = failure(message, Code.CANCELLED)
                elif self._request.cancelled:
                    return
                else:
                    size = _RESPONSE_OVERHEAD_BYTES + sum(map(byte_size, response.outputs.values()))
                    self._unread.append(size)
                    self._unread_bytes += size
            if not self._finished:
                self._finished = response.final
                self._deliver(response)

    def _wait_for_room(self) -> bool:
        began = self._waiting_since = time.monotonic()
        has_room = self._changed.wait_for(self._has_room, STALL_S)
        self._waited_s += time.monotonic() - began
        self._waiting_since = None
        return has_room

    @property
    def waited_s(self) -> float:
        """How long senders have waited for the reader."""
        with self._changed:
            since = self._waiting_since
            return self._waited_s + (time.monotonic() - since if since else 0)

    def _has_room(self) -> bool:
        # Two responses may always be on their way, so that large ones overlap too.
        window = SIBLINGS_WINDOW_BYTES if self._has_siblings() else WINDOW_BYTES
        behind = len(self._unread) >= 2 and self._unread_bytes >= window
        return not behind or self._request.cancelled or self._finished

    def acknowledge(self) -> None:
        with self._changed:
            if self._unread:
                self._unread_bytes -= self._unread.popleft()
            self._changed.notify_all()

    def wake(self) -> None:
        """Wake waiting senders. Call this when the request is cancelled, or gets a sibling."""
        with self._changed:
            self._changed.notify_all()


class Executor(Protocol):
    """What a scheduler needs of a backend."""

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]: ...

    def is_ready(self) -> bool: ...
