"""Calls in both directions over a channel. The manager has one such line to each other process."""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from deployments.links.channel import Channel
from deployments.links.wire import Message, RpcMessage
from serve_app.core.errors import RequestError
from serve_app.core.log import for_client
from serve_app.core.tasks import spawn

P = ParamSpec("P")
T = TypeVar("T")


class RpcClosedError(Exception):
    """The call may or may not have been carried out."""


class RpcChannel:
    needs_pings = True

    def __init__(self, served: object, on_closed: Callable[[], None]) -> None:
        """The other end calls the methods of `served`. They start in the order of the calls."""
        self.channel: Channel
        self._served = served
        self._on_closed = on_closed
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Sends the call at once, whether or not its answer is awaited."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())  # No warning.
        if self.channel.closed:
            answer.set_exception(RpcClosedError())
        else:
            number = next(self._numbers)
            self._answers[number] = answer
            self.channel.send(RpcMessage(number, method.__name__, pickle.dumps((args, kwargs))))
        return answer

    def message_received(self, message: Message, attachments: object) -> None:
        assert isinstance(message, RpcMessage)
        if message.method:
            spawn(self._serve(message))
        elif not (answer := self._answers.pop(message.call)).done():
            value = pickle.loads(message.data)
            (answer.set_exception if isinstance(value, RequestError) else answer.set_result)(value)

    async def _serve(self, note: RpcMessage) -> None:
        try:
            args, kwargs = pickle.loads(note.data)
            value = await getattr(self._served, note.method)(*args, **kwargs)
        except Exception as error:
            value = for_client(error)
        if not self.channel.closed:
            self.channel.send(RpcMessage(note.call, "", pickle.dumps(value)))

    def channel_closed(self) -> None:
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(RpcClosedError())
        self._answers.clear()
        self._on_closed()
