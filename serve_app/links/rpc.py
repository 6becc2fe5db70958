"""Remote calls in both directions over a channel, between the manager and each other process."""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from serve_app.core.errors import RequestError
from serve_app.core.log import for_client
from serve_app.core.tasks import mark_retrieved, spawn
from serve_app.links.channel import Channel
from serve_app.links.wire import Message, RpcMessage

P = ParamSpec("P")
T = TypeVar("T")


class RpcClosedError(Exception):
    """The channel closed before the answer came. The call may or may not have been made."""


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
        """Call a method at the other end. It is sent at once, whether or not this is awaited."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(mark_retrieved)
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
            if isinstance(value, RequestError):
                answer.set_exception(value)
            else:
                answer.set_result(value)

    async def _serve(self, call: RpcMessage) -> None:
        try:
            args, kwargs = pickle.loads(call.data)
            value = await getattr(self._served, call.method)(*args, **kwargs)
        except Exception as error:
            value = for_client(error)
        if not self.channel.closed:
            self.channel.send(RpcMessage(call.call, "", pickle.dumps(value)))

    def channel_closed(self, unsent: object) -> None:
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(RpcClosedError())
        self._answers.clear()
        self._on_closed()
