"""A caller's end of a channel: the requests that it has out with one replica."""

from collections.abc import Callable

from deployments.links.opening import Address, dial
from deployments.links.wire import Cancel, Draining, Message, Reply, read_response
from serve_app.errors import Code
from serve_app.log import logger
from serve_app.messages import Request, Respond, Response, failure
from serve_app.tasks import spawn
from serve_app.tensors import Reference, read_async


class Connection:
    def __init__(self, model: str, address: Address, on_retired: Callable[[], None]) -> None:
        self.address = address
        self._model = model
        self._on_retired = on_retired
        self._retired = False
        # By the id of the request, which is kept here so that no other can have it.
        self.calls: dict[int, tuple[Request, Respond]] = {}
        self._reading = 0
        self._channel = dial(address, self)

    def submit(self, request: Request, respond: Respond) -> None:
        if self._channel.congested:
            respond(failure(f"model {self._model!r} is not taking requests", Code.UNAVAILABLE))
            return
        self.calls[id(request)] = (request, respond)
        request.holder = self
        self._channel.next_frame().add_request(id(request), request)

    def cancel(self, request: Request) -> None:
        if id(request) in self.calls:
            self._channel.send(Cancel(id(request)))

    def retire(self) -> None:
        """Take no more requests, and close after the last answer."""
        if not self._retired:
            self._retired = True
            self._on_retired()
            self._close_if_done()

    def _close_if_done(self) -> None:
        if self._retired and not self.calls and not self._reading:
            self._channel.close()

    @property
    def watchful(self) -> bool:
        return bool(self.calls)

    def message_received(self, message: Message, references: list[Reference]) -> None:
        if isinstance(message, Reply):
            _, respond = self.calls.pop(message.call)
            response = read_response(message, references)
            if references:
                self._reading += 1
                spawn(self._read_then_respond(response, respond))
            else:
                respond(response)
                self._close_if_done()
        elif isinstance(message, Draining):
            self.retire()

    async def _read_then_respond(self, response: Response, respond: Respond) -> None:
        """What a replica stored dies with it, so the channel stays open until it is read."""
        try:
            response.outputs = {name: await read_async(t) for name, t in response.outputs.items()}
        except Exception as error:
            logger.error("an output of %r was lost: %s", self._model, error)
            response = failure(f"an output of model {self._model!r} was lost", Code.UNAVAILABLE)
        self._reading -= 1
        self._close_if_done()
        respond(response)

    def channel_closed(self) -> None:
        calls, self.calls = self.calls, {}
        self.retire()
        for _, respond in calls.values():
            message = f"the replica of model {self._model!r} that had this request died"
            respond(failure(message, Code.UNAVAILABLE))
