"""A caller's end of a channel: the requests that it has out with one replica."""

import asyncio
import weakref
from collections.abc import Callable, Sequence

import msgspec

from deployments.links.channel import Address, Transport
from deployments.links.wire import (
    Acknowledge,
    Attachment,
    Cancel,
    Draining,
    Message,
    Probe,
    Reply,
    read_response,
)
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Respond, Response, failure
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Stored, read_all


class _Call(msgspec.Struct):
    request: Request
    respond: Respond
    reading: asyncio.Task[None] | None = None
    """Reads its latest response's tensors from the store. Later responses wait for that."""


class _Lease:
    """Keeps a connection open while a stored tensor is in use, since it dies with its replica."""


class Connection:
    def __init__(
        self, model: str, transport: Transport, address: Address, on_retired: Callable[[], None]
    ) -> None:
        self.is_local = address.node == transport.node
        self._model = model
        self._on_retired = on_retired
        self._retired = False
        # By the id of the request, which is kept here so that no other can have it.
        self.calls: dict[int, _Call] = {}
        self._leases = 0
        self._channel = transport.dial(address, self)

    def submit(self, request: Request, respond: Respond) -> None:
        if self._channel.congested:
            respond(failure(f"model {self._model!r} is not taking requests", Code.UNAVAILABLE))
            return
        self.calls[id(request)] = _Call(request, respond)
        request.holder = self
        self._channel.next_frame().add_request(id(request), request)

    async def probe(self) -> bool:
        token, answers = Request({}), asyncio.Queue[Response]()
        self.calls[id(token)] = _Call(token, answers.put_nowait)
        self._channel.send(Probe(id(token)))
        return (await answers.get()).error is None

    def cancel(self, request: Request) -> None:
        if id(request) in self.calls:
            self._channel.send(Cancel(id(request)))

    def acknowledge(self, request: Request) -> None:
        if id(request) in self.calls:
            self._channel.send(Acknowledge(id(request)))

    def retire(self) -> None:
        """Take no more requests, and close after the last answer."""
        if not self._retired:
            self._retired = True
            self._on_retired()
            self._close_if_done()

    def _close_if_done(self) -> None:
        if self._retired and not self.calls and not self._leases:
            self._channel.close()

    @property
    def needs_pings(self) -> bool:
        return bool(self.calls)

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None:
        if isinstance(message, Reply):
            call = self.calls.pop(message.call) if message.final else self.calls[message.call]
            if attachments or call.reading is not None:
                self._deliver(call, read_response(message, attachments, self._lease()))
            else:
                call.respond(read_response(message, attachments, None))
            if self._retired:
                self._close_if_done()
        elif isinstance(message, Draining):
            self.retire()

    def _deliver(self, call: _Call, response: Response) -> None:
        stored = Stored in map(type, response.outputs.values())
        if call.reading is not None or (stored and not call.request.by_reference):
            call.reading = spawn(_read_then_respond(call.reading, response, call.respond))
        else:
            call.respond(response)

    def _lease(self) -> _Lease:
        lease = _Lease()
        self._leases += 1
        ended = weakref.finalize(lease, self._channel.loop.call_soon_threadsafe, self._lease_ended)
        ended.atexit = False
        return lease

    def _lease_ended(self) -> None:
        self._leases -= 1
        self._close_if_done()

    def channel_closed(self) -> None:
        calls, self.calls = self.calls, {}
        self.retire()
        for call in calls.values():
            message = f"the replica of model {self._model!r} that had this request died"
            self._deliver(call, failure(message, Code.UNAVAILABLE))


async def _read_then_respond(
    before: asyncio.Task[None] | None, response: Response, respond: Respond
) -> None:
    try:
        response.outputs = await read_all(response.outputs)
    except RequestError as error:
        response.outputs, response.error = {}, RequestError(str(error), error.code)
    if before is not None:
        await before
    respond(response)
