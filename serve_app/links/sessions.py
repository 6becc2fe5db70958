"""A replica's end of its channels: it submits what callers send, and sends back the responses."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, Servable, failure, not_started
from serve_app.core.tasks import Notifier, spawn
from serve_app.links.channel import Channel
from serve_app.links.multiplexer import Multiplexer, Stream
from serve_app.links.standby import SchedulerView, StandbyRequests
from serve_app.links.wire import (
    Acknowledge,
    Attachment,
    Cancel,
    Malformed,
    Message,
    Ping,
    Pong,
    Probe,
    Recall,
    Submit,
    read_request,
)

_BLOCKED_S = 1


class BusyTime:
    """The time that requests have spent in a replica. Unlike a sampled count, it misses none."""

    def __init__(self) -> None:
        self._count = self._busy_ns = self._counted_ns = 0

    def count(self, change: int) -> None:
        """Note a change in the number of requests that are queued or running."""
        now = time.monotonic_ns()
        self._busy_ns += self._count * (now - self._counted_ns)
        self._count += change
        self._counted_ns = now

    @property
    def seconds(self) -> float:
        self.count(0)
        return self._busy_ns / 1e9


class Callers:
    """A replica's channels. Each stream on them leads to the `Sessions` that its greeting names."""

    def __init__(self, sessions_for: Callable[[bytes], "Sessions"]) -> None:
        self._sessions_for = sessions_for
        self._channels: set[Multiplexer] = set()
        self._changed = Notifier()
        self._draining = False

    def accept(self, channel: Channel, greeting: object) -> Multiplexer:
        multiplexer = Multiplexer(self._channel_closed, self._accept_stream)
        multiplexer.channel = channel
        self._channels.add(multiplexer)
        if self._draining:
            multiplexer.announce_draining()
        return multiplexer

    def _accept_stream(self, stream: Stream, greeting: bytes) -> "_Session":
        return _Session(self._sessions_for(greeting), stream)

    def _channel_closed(self, multiplexer: Multiplexer) -> None:
        self._channels.discard(multiplexer)
        self._changed.notify()

    def announce_draining(self) -> None:
        self._draining = True
        for multiplexer in self._channels:
            multiplexer.announce_draining()

    async def drain(self) -> None:
        """Serve until every caller has closed, since only it knows that nothing is on the way."""
        self.announce_draining()
        await self._changed.wait_until(lambda: not self._channels)


class Sessions:
    """What the streams to one model have in common."""

    def __init__(
        self,
        servable: Servable,
        scheduler: SchedulerView | None,
        capacity: int,
        busy_time: BusyTime,
    ) -> None:
        """`capacity` is the number of requests that the model can run at once."""
        self.servable = servable
        self.scheduler = scheduler
        """None for a sequence model or an ensemble, whose requests cannot be taken back."""
        self.standby = StandbyRequests(scheduler, capacity) if scheduler else None
        self.busy_time = busy_time
        self.open: set[_Session] = set()
        self.exiting = False

    def give_back_all(self) -> None:
        """Answer each request that is queued, or comes from now on, with NOT_STARTED."""
        self.exiting = self.scheduler is not None
        for session in self.open:
            session.give_back(list(session.requests))

    @property
    def is_blocked(self) -> bool:
        """Whether a new request would wait for an execution that has been running for a while."""
        if self.scheduler is None:
            return True  # Only its answers show that it works.
        since_s = time.monotonic() - self.scheduler.executions.last_finished_at
        return since_s > _BLOCKED_S and not self.scheduler.has_idle_instance


class _Session:
    def __init__(self, sessions: Sessions, stream: Stream) -> None:
        self._stream = stream
        self._sessions = sessions
        sessions.open.add(self)
        self.requests: dict[int, Request] = {}
        self._notices = (
            sessions.standby.for_caller(stream, self.requests) if sessions.standby else None
        )

    @property
    def needs_pings(self) -> bool:
        return bool(self.requests)

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None:
        if isinstance(message, Submit) and self._sessions.exiting:
            self._reply(message.call, not_started())
        elif isinstance(message, Submit):
            request = self.requests[message.call] = read_request(message, attachments)
            if not self._stream.channel.has_socket:  # A large output has no other way back.
                request.by_reference = True
            if message.standby and self._notices is not None:
                self._notices.add(request, message.call)
            self._sessions.busy_time.count(+1)
            self._sessions.servable.submit(request, partial(self._reply, message.call))
        elif isinstance(message, Cancel) and message.call in self.requests:
            self.requests[message.call].cancel()
        elif isinstance(message, Acknowledge) and message.call in self.requests:
            self.requests[message.call].acknowledge()
        elif isinstance(message, Probe):
            spawn(self._probe(message.call))
        elif isinstance(message, Malformed):
            self._reply(message.call, failure(message.cause, Code.INVALID_ARG))
        elif isinstance(message, Recall):
            self.give_back(message.calls)
        elif isinstance(message, Ping):
            self._stream.send(Pong(self._sessions.is_blocked))

    def give_back(self, calls: list[int]) -> None:
        """Answer those of these requests that are still queued with NOT_STARTED."""
        for call in calls:
            if self._sessions.scheduler is not None and call in self.requests:
                self._sessions.scheduler.withdraw(self.requests[call])

    async def _probe(self, call: int) -> None:
        ready = await self._sessions.servable.probe()
        self._reply(call, Response() if ready else failure("not ready", Code.UNAVAILABLE))

    def _reply(self, call: int, response: Response) -> None:
        request = self.requests.pop(call, None) if response.final else self.requests.get(call)
        if response.final and request is not None:
            self._sessions.busy_time.count(-1)
            if self._notices is not None and self._notices.waiting:
                self._notices.answered(request)
        if not self._stream.closed:
            by_reference = request is not None and request.by_reference
            self._stream.frame().add_response(call, response, by_reference)
            self._stream.channel.send_soon()

    def channel_closed(self, unsent: object) -> None:
        self._sessions.open.discard(self)
        for request in list(self.requests.values()):
            request.cancel()
