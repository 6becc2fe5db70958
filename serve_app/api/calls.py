"""Calls in progress. Responses arrive on the client's loop; any other thread may wait for them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor, Future, InvalidStateError
from functools import partial
from threading import Lock
from typing import Any, Self

from serve_app.api.values import Result, to_result
from serve_app.core.errors import RequestError
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Array

OnLoop = Callable[[Callable[[], object]], None]


class Call(Future[Result]):
    """A future that can be awaited too. Cancelling it cancels the request, also a running one."""

    def __init__(
        self, request: Request, buffers: Mapping[str, Array], on_loop: OnLoop, callbacks: Executor
    ) -> None:
        super().__init__()
        self._buffers = buffers
        self._callbacks = callbacks
        self._cancel_request = partial(on_loop, request.cancel)

    def _receive(self, response: Response) -> None:
        if not self.set_running_or_notify_cancel():  # The caller has its buffers back.
            return
        try:
            self.set_result(to_result(response, self._buffers))
        except RequestError as error:
            self.set_exception(error)

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._cancel_request()
        return cancelled

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        """Callbacks run in turn on a thread of their own, so they may block and call the server."""

        def run(done: Future[Result]) -> None:
            finished: Future[None] = Future()  # Only so that an exception is logged as usual.
            finished.add_done_callback(lambda _: fn(done))
            self._callbacks.submit(finished.set_result, None)

        super().add_done_callback(run)

    def __await__(self) -> Generator[Any, None, Result]:
        own: Future[Result] = Future()
        Future.add_done_callback(self, lambda _: _copy_outcome(self, own))
        own.add_done_callback(self._cancel_with)
        return asyncio.wrap_future(own).__await__()

    def _cancel_with(self, awaited: Future[Result]) -> None:
        if awaited.cancelled():
            self.cancel()


def _copy_outcome(done: Future[Result], other: Future[Result]) -> None:
    with contextlib.suppress(InvalidStateError):
        if done.cancelled():
            other.cancel()
        elif (error := done.exception()) is not None:
            other.set_exception(error)
        else:
            other.set_result(done.result())


class ResponseQueue:
    """A stream's responses. The sender holds only this, so a dropped `Stream` is noticed."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._arrived: deque[Future[Response]] = deque()
        self._awaited: Future[Response] | None = None

    def receive(self, response: Response) -> None:
        with self._lock:
            slot, self._awaited = self._awaited or Future(), None
            if not self._arrived or self._arrived[-1] is not slot:
                self._arrived.append(slot)
        slot.set_result(response)

    def first(self) -> Future[Response]:
        with self._lock:
            if not self._arrived:
                self._awaited = Future()
                self._awaited.set_running_or_notify_cancel()  # A reader that gives up leaves it be.
                self._arrived.append(self._awaited)
            return self._arrived[0]

    def drop_first(self) -> None:
        with self._lock:
            self._arrived.popleft()


class Stream:
    """The results of one request, for `for` or `async for`. A slow reader slows the model."""

    def __init__(self, request: Request, responses: ResponseQueue, on_loop: OnLoop) -> None:
        self._request = request
        self._responses = responses
        self._on_loop = on_loop
        self._finished = False

    def _take(self, response: Response) -> Result | None:
        self._responses.drop_first()
        self._finished = response.final
        if not response.final:
            self._on_loop(self._request.acknowledge)
        return None if response.is_bare_end else to_result(response, None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if self._finished or (result := self._take(self._responses.first().result())) is None:
            raise StopIteration
        return result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if not self._finished:
            result = self._take(await asyncio.wrap_future(self._responses.first()))
            if result is not None:
                return result
        raise StopAsyncIteration

    def cancel(self) -> None:
        """Cancel the request. Dropping the stream does so too."""
        if not self._finished:
            self._finished = True
            self._on_loop(self._request.cancel)

    __del__ = cancel
