"""The requests that wait for a model which has no replica, or is not resident in its pool."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import (
    Request,
    Respond,
    Response,
    cancellation,
    failure,
    not_started,
    queue_timeout,
)
from serve_app.core.tasks import spawn
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.job import Job

_RETRY_S = 0.1
"""The pause before asking again, if the replica that woke has not become reachable."""


class _Held(Protocol):
    @property
    def request(self) -> Request: ...

    @property
    def respond(self) -> Respond: ...

    @property
    def arrived(self) -> float: ...


Call = TypeVar("Call", bound=_Held)


def queue_policies(config: ModelConfig) -> ModelConfig:
    """A model's name and queue policies. With no batch size, every request is due at once."""
    policies = ModelConfig(name=config.name)
    policies.dynamic_batching.CopyFrom(config.dynamic_batching)
    return policies


class PendingRequests(Generic[Call]):
    def __init__(
        self, new_queue: Callable[[], BatchQueue], wake: Callable[[], Awaitable[None]]
    ) -> None:
        """The queue has the model's limits, priorities and timeouts. `wake` waits for the model."""
        self._new_queue = new_queue
        self._wake = wake
        self._waiting: dict[Request, tuple[Job, Call]] = {}
        self._waking: asyncio.Task[None] | None = None
        self.sequences: set[int | str] = set()
        """The sequences whose first request is held."""

    @cached_property
    def _queue(self) -> BatchQueue:
        """Made on first use, since most of a pool's thousands of models never need one."""
        return self._new_queue()

    def __len__(self) -> int:
        return len(self._waiting)

    def hold(self, call: Call) -> None:
        request = call.request
        job = Job(request, call.respond, call.arrived)
        try:
            timeout_s = self._queue.push(job)
        except RequestError as error:
            call.respond(Response(error=error.with_traceback(None)))
            return
        if timeout_s:
            left_s = call.arrived + timeout_s - time.monotonic()
            job.timer = asyncio.get_running_loop().call_later(left_s, self._time_out, job)
        self._waiting[request] = (job, call)
        self.sequences.add(request.correlation_id)
        request.holder = self
        if self._waking is None or self._waking.done():
            self._waking = spawn(self._keep_waking())

    def take_all(self) -> list[Call]:
        """Remove and give the requests, in the order in which the model should get them."""
        calls: list[Call] = []
        while self._waiting:
            batch = self._queue.take(time.monotonic())
            assert isinstance(batch, list)
            calls += map(self._forget, batch)
        return calls

    def _forget(self, job: Job) -> Call:
        if job.timer is not None:
            job.timer.cancel()
        _, call = self._waiting.pop(job.request)
        if not self._waiting:
            self.sequences.clear()
        return call

    def reject_all(self, cause: str) -> None:
        for call in self.take_all():
            call.respond(failure(cause, Code.UNAVAILABLE))

    async def _keep_waking(self) -> None:
        while self._waiting:
            try:
                await self._wake()
            except RequestError as error:
                self.reject_all(str(error))
            if self._waiting:
                await asyncio.sleep(_RETRY_S)

    def _time_out(self, job: Job) -> None:
        if self._queue.time_out(job):
            self._forget(job).respond(queue_timeout())

    def cancel(self, request: Request) -> None:
        self._drop(request, cancellation())

    def withdraw(self, request: Request) -> None:
        self._drop(request, not_started())

    def _drop(self, request: Request, response: Response) -> None:
        if request in self._waiting:
            job, _ = self._waiting[request]
            self._queue.remove(job)
            self._forget(job).respond(response)

    def acknowledge(self, request: Request) -> None:
        pass
