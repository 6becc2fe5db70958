"""A request inside a replica, and what runs it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from serve_app.core.messages import Request, Respond, Response
from serve_app.scheduling.response_stream import ResponseStream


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
    thread: int = 0
    """On the first job of a batch, the id of the thread that runs it."""
    reschedule: bool = False
    """Set by a model that wants the request in a later batch too."""


Send: TypeAlias = Callable[[Response], None]
OpenStream: TypeAlias = Callable[[Job], Send]
"""Returns the `send` of a job's response stream. Any thread may call both."""
BeforeStart: TypeAlias = Callable[[list[Job]], Awaitable[list[Job]] | None]
"""Gives None if a batch may go on at once. Otherwise it gives, in time, the jobs that may.

The others go back to their callers as not started. If it raises meanwhile, the batch fails.
"""


class Executor(Protocol):
    """What a scheduler needs of a backend."""

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]: ...

    def is_ready(self) -> bool: ...


class Queue(Protocol):
    """Decides what runs next. `BatchQueue` describes the methods."""

    is_plain: bool
    """Whether every batch is one request, and is due at once."""
    has_delay: bool
    """Whether a lone request may have to wait for others."""

    def __len__(self) -> int: ...

    def push(self, job: Job) -> float: ...

    def remove(self, job: Job) -> None: ...

    def client_left(self, job: Job, now: float) -> None: ...

    def time_out(self, job: Job) -> bool: ...

    def take(self, now: float) -> list[Job] | float: ...
