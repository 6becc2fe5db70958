"""Business logic scripting (BLS): how a model waits for the answers to its calls."""

import asyncio
import contextlib
import queue
from collections.abc import Callable
from typing import Self

from serve_app.backends.base import ModelCalls
from serve_app.backends.python.response import InferenceResponse
from serve_app.core.messages import Request, Respond, Response

Start = Callable[[Respond], None]
"""Submits a call's request, given the function that gets its responses."""
Wrap = Callable[[Response], InferenceResponse]


def wait_async(
    start: Start, calls: ModelCalls, request: Request, wrap: Wrap
) -> asyncio.Future[InferenceResponse]:
    """Start a call and return a future, as in Triton, so that it runs before it is awaited."""
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[InferenceResponse] = loop.create_future()

    def deliver(response: Response) -> None:
        if not answer.done():
            answer.set_result(wrap(response))

    def respond(response: Response) -> None:
        with contextlib.suppress(RuntimeError):  # The model's own loop may have closed.
            loop.call_soon_threadsafe(deliver, response)

    def cancel_too(done: asyncio.Future[InferenceResponse]) -> None:
        if done.cancelled():
            calls.loop.call_soon_threadsafe(request.cancel)

    answer.add_done_callback(cancel_too)
    start(respond)
    return answer


def iterator_async(
    start: Start, calls: ModelCalls, request: Request, wrap: Wrap
) -> "asyncio.Future[ResponseIterator]":
    """As in Triton, the future is done at the first response. Until then, other coroutines run."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[None] = loop.create_future()
    has_responded = False

    def note_first() -> None:
        if not first.done():
            first.set_result(None)

    def start_noting_first(receive: Respond) -> None:
        def respond(response: Response) -> None:
            nonlocal has_responded
            receive(response)
            if not has_responded:
                has_responded = True
                with contextlib.suppress(RuntimeError):  # The model's own loop may have closed.
                    loop.call_soon_threadsafe(note_first)

        start(respond)

    async def when_first(responses: ResponseIterator) -> ResponseIterator:
        try:
            await first
        except asyncio.CancelledError:
            responses.cancel()
            raise
        return responses

    return loop.create_task(when_first(ResponseIterator(start_noting_first, calls, request, wrap)))


class _ResponseQueue:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.responses: queue.SimpleQueue[Response] = queue.SimpleQueue()
        self._discarding = False

    def receive(self, response: Response) -> None:
        if not self._discarding:
            self.responses.put(response)
        elif not response.final:
            self.request.acknowledge()

    def discard(self) -> None:
        self._discarding = True
        while not self.responses.empty():
            self.receive(self.responses.get())


class ResponseIterator:
    """The responses of a decoupled call. The last may be empty."""

    def __init__(self, start: Start, calls: ModelCalls, request: Request, wrap: Wrap) -> None:
        self._wrap = wrap
        self._on_loop = calls.loop.call_soon_threadsafe
        self._queue = _ResponseQueue(request)
        self._finished = False
        start(self._queue.receive)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if self._finished:
            raise StopIteration
        response = self._queue.responses.get()
        self._finished = response.final
        if not response.final:
            self._on_loop(self._queue.request.acknowledge)
        return self._wrap(response)

    def cancel(self) -> None:
        self._on_loop(self._queue.request.cancel)

    def __del__(self) -> None:
        """Discard the unread responses. As in Triton, the call still runs to its end."""
        if not self._finished:
            self._on_loop(self._queue.discard)
