"""The requests that a caller holds while a model has no replica: it scales up, or one died."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from deployments.links.connection import Call
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Response, cancellation, failure, queue_timeout
from serve_app.core.tasks import spawn
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.job import Job

_RETRY_S = 0.1
"""The pause before asking again, if the replica that woke has not become reachable."""


class PendingRequests:
    def __init__(self, queue: BatchQueue, wake: Callable[[], Awaitable[None]]) -> None:
        """`queue` has the model's limits, priorities and timeouts. `wake` waits for a replica."""
        self._queue = queue
        self._wake = wake
        self._waiting: dict[Request, tuple[Job, Call]] = {}
        self._waking: asyncio.Task[None] | None = None
        self.sequences: set[int | str] = set()
        """The sequences whose first request is held."""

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
        while self._queue:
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
            await asyncio.sleep(_RETRY_S)

    def _time_out(self, job: Job) -> None:
        if self._queue.time_out(job):
            self._forget(job).respond(queue_timeout())

    def cancel(self, request: Request) -> None:
        if request in self._waiting:
            job, _ = self._waiting[request]
            self._queue.remove(job)
            self._forget(job).respond(cancellation())

    def acknowledge(self, request: Request) -> None:
        pass
