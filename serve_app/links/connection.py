"""A caller's end of a channel: the requests that it has out with one replica."""

import asyncio
import time
import weakref
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import ONLY_IF_OPEN, Request, Respond, Response, failure, lost
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Stored, read_all
from serve_app.links.channel import Address
from serve_app.links.pool_transport import StreamTransport
from serve_app.links.replica_health import ReplicaHealth
from serve_app.links.wire import (
    Acknowledge,
    Attachment,
    Cancel,
    Draining,
    Message,
    Ping,
    Pong,
    Probe,
    Recall,
    Reply,
    Silence,
    Starting,
    has_references,
    read_response,
)

_PROBE_TIMEOUT_S = 5
"""A replica times its model out too, but may itself be stopped or cut off."""


class Call(msgspec.Struct):
    """A request as its caller holds it, on whichever replica it is."""

    request: Request
    respond: Respond
    arrived: float
    sent: float = 0
    standby: bool = False
    """Whether its replica is known not to have started it."""
    responded: bool = False
    """Whether a stream of responses has begun."""
    retried: bool = False
    """Whether it may have started on a replica that died."""
    deaths: int = 0
    reading: asyncio.Task[None] | None = None
    """Reads its latest response's tensors from the store. Later responses wait for that."""


class Replica(NamedTuple):
    id: str
    address: Address
    has_readiness: bool
    window: int
    """How many requests it can run at once, or 0 if that depends on the model.

    A caller's further requests are on standby.
    """
    rank: int = 0
    """Its place in its pool, which its replacement takes over."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs on which it can open a client's CUDA shared memory."""


class ConnectionOwner(Protocol):
    def connection_retired(self, connection: "Connection") -> None: ...

    def resend(self, call: Call) -> None:
        """Send a request again that its replica has given back."""

    def resend_after_death(self, call: Call) -> bool:
        """Send a dead replica's request again if that is allowed. Gives whether it is."""

    def health_changed(self) -> None: ...


class _Lease:
    """Keeps a connection open while a stored tensor is in use, since it dies with its replica."""


class Connection:
    def __init__(
        self, model: str, transport: StreamTransport, replica: Replica, owner: ConnectionOwner
    ) -> None:
        self.id = replica.id
        self.rank = replica.rank
        self.is_local = replica.address.node == transport.node
        self.health = ReplicaHealth()
        self._model = model
        self._owner = owner
        self._window = replica.window
        self._retired = self._pinged = False
        # By `id(request)`, which no other object can get while the request is held here.
        self.calls: dict[int, Call] = {}
        self._leases = 0
        self._stream = transport.dial(replica.address, self)

    def submit(self, call: Call) -> None:
        if self._stream.channel.congested:
            message = f"model {self._model!r} is not taking requests"
            call.respond(failure(message, Code.UNAVAILABLE))
            return
        request = call.request
        call.standby = len(self.calls) >= self._window or request.standby
        self.calls[id(request)] = call
        request.holder = self
        self._stream.frame().add_request(id(request), request, call.standby)
        self._stream.channel.send_soon()

    async def probe(self) -> bool:
        token, answers, now = Request({}), asyncio.Queue[Response](), time.monotonic()
        # As one that has had a response, it is neither sent again nor counted as an execution.
        self.calls[id(token)] = Call(token, answers.put_nowait, now, now, responded=True)
        self._stream.send(Probe(id(token)))
        try:
            return (await asyncio.wait_for(answers.get(), _PROBE_TIMEOUT_S)).error is None
        except TimeoutError:
            return False

    def silent_s(self, now: float) -> float:
        """How long it has had requests without a sign of progress."""
        for oldest in self.calls.values():
            return now - max(oldest.sent, self.health.progress_at)
        return 0

    def ping(self) -> None:
        if not self._pinged:
            self._pinged = True
            self._stream.send(Ping())

    def recall(self, calls: Iterable[Call]) -> None:
        """Ask for requests back. Those that are still queued go to `resend`."""
        if ids := [id(call.request) for call in calls]:
            self._stream.send(Recall(ids))

    def cancel(self, request: Request) -> None:
        if id(request) in self.calls:
            self._stream.send(Cancel(id(request)))

    def acknowledge(self, request: Request) -> None:
        if id(request) in self.calls:
            self._stream.send(Acknowledge(id(request)))

    def retire(self) -> None:
        """Take no more requests, and close after the last answer."""
        if not self._retired:
            self._retired = True
            self._owner.connection_retired(self)
            self._close_if_done()

    def _close_if_done(self) -> None:
        if self._retired and not self.calls and not self._leases:
            self._stream.close()

    @property
    def needs_pings(self) -> bool:
        return bool(self.calls)

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None:
        if isinstance(message, Reply):
            call = self.calls.pop(message.call) if message.final else self.calls[message.call]
            self._replied(call, message, attachments)
            if self._retired:
                self._close_if_done()
        elif isinstance(message, Starting):
            self._window = message.window
            for number in message.calls:
                self.calls[number].standby = False
        elif isinstance(message, Pong):
            self._pinged = False
            if not message.blocked:
                self.health.progressed()
        elif isinstance(message, Silence):
            self.health.is_silent = message.is_silent
            self._owner.health_changed()
        elif isinstance(message, Draining):
            self.retire()

    def _replied(self, call: Call, reply: Reply, attachments: Sequence[Attachment]) -> None:
        if reply.error is not None and reply.error[0] == Code.NOT_STARTED:
            self._owner.resend(call)
            return
        if reply.timing is not None or not reply.final:  # The model has run.
            if call.responded or call.request.cancelled:
                self.health.progressed()
            else:
                self.health.executed(reply.timing, failed=reply.error is not None)
                if reply.error is not None:
                    self._owner.health_changed()
            call.responded |= not reply.final
        if call.reading is not None or (attachments and has_references(attachments)):
            self._deliver(call, read_response(reply, attachments, self._lease()))
        else:
            call.respond(read_response(reply, attachments, None))

    def _deliver(self, call: Call, response: Response) -> None:
        stored = Stored in map(type, response.outputs.values())
        if call.reading is not None or (stored and not call.request.by_reference):
            call.reading = spawn(self._read_then_respond(call, call.reading, response))
        else:
            call.respond(response)

    async def _read_then_respond(
        self, call: Call, before: asyncio.Task[None] | None, response: Response
    ) -> None:
        try:
            response.outputs = await read_all(response.outputs)
        except RequestError as error:  # A stored tensor dies with its replica.
            if not call.responded:
                call.reading = None
                if self._owner.resend_after_death(call):
                    return
            response.outputs, response.error = {}, RequestError(str(error), error.code)
        if before is not None:
            await before
        call.respond(response)

    def _lease(self) -> _Lease:
        lease, loop = _Lease(), self._stream.channel.loop
        self._leases += 1
        ended = weakref.finalize(lease, loop.call_soon_threadsafe, self._lease_ended)
        ended.atexit = False
        return lease

    def _lease_ended(self) -> None:
        self._leases -= 1
        self._close_if_done()

    def channel_closed(self, unsent: Container[int]) -> None:
        calls, self.calls = self.calls, {}
        self.retire()
        for number, call in calls.items():
            call.standby |= number in unsent
            if call.responded or not self._owner.resend_after_death(call):
                cause = f"the replica of model {self._model!r} that had this request died"
                if call.responded:  # Its sequence was there.
                    call.request.flags &= ~ONLY_IF_OPEN
                self._deliver(call, lost(call.request, cause))
