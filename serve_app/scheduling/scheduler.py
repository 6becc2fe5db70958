"""Runs a model: takes batches from its queue, and gives each to an idle instance."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.log import logger, without_paths
from serve_app.core.messages import (
    Request,
    Respond,
    Response,
    cancellation,
    failure,
    not_started,
    queue_timeout,
)
from serve_app.core.tasks import Notifier, spawn
from serve_app.scheduling.executions import ExecutionCounters, Executions, TimeLimit
from serve_app.scheduling.instance import Worker
from serve_app.scheduling.job import Executor, Job, Queue, Send
from serve_app.scheduling.response_stream import ResponseStream
from serve_app.telemetry import stages

_PROBE_TIMEOUT_S = 5
_QUICK_S = 300e-6
"""The event loop may wait this long for an execution, which is a few wake-ups of a thread."""
_QUICK_WITHOUT_OVERLAP_S = 3e-3
"""And this long if it could do little meanwhile: no other request is here, or the GIL is held."""
_STUCK = "the model is stuck in an earlier request, past its execution timeout"


class Scheduler:
    """Queues one model version's requests, and runs batches of them on idle instances.

    Its methods run on the event loop, except those that execute or that say otherwise.
    """

    def __init__(
        self,
        queue: Queue,
        backend: Executor,
        instances: Sequence[Worker],
        stats: ExecutionCounters,
        limit: TimeLimit | None = None,
        holds_gil: bool = False,
    ) -> None:
        self._quick_s = _QUICK_WITHOUT_OVERLAP_S if holds_gil else _QUICK_S
        self._stats = stats
        self._limit = limit
        self.executions = Executions(limit.seconds if limit else None, self._overran)
        self._loop = asyncio.get_running_loop()
        self._queue = queue
        self._backend = backend
        self._idle = list(instances)
        self._instances = len(instances)
        self._queued: dict[Request, Job] = {}
        self._running: dict[Request, Job] = {}  # From the first execution to the final response.
        self._siblings: dict[int, set[Job]] = {}  # The jobs made for one ensemble or BLS request.
        self._dispatch_pending = False
        self._delay_timer: asyncio.TimerHandle | None = None
        self._probing: asyncio.Future[bool] | None = None
        self._answered: Notifier | None = None
        self.on_cancel: Callable[[], None] = lambda: None
        """Called when a request that the model is running is cancelled."""
        self.announce: Callable[[list[Job]], Awaitable[list[Job]] | None] = lambda batch: None
        """Tells a batch's callers that it starts. If that takes time, it gives who was told."""
        self.acquire: Callable[[list[Job], Collection[Request]], Awaitable[None]] | None = None
        """Waits until a batch has the rate limiter's resources. That counts as queue time."""

    @property
    def ready(self) -> bool:
        return len(self.executions.stuck) < self._instances

    @property
    def has_idle_instance(self) -> bool:
        return bool(self._idle)

    @property
    def pending(self) -> int:
        return len(self._queued)

    @property
    def unfinished(self) -> int:
        return len(self._queued) + len(self._running)

    async def drained(self) -> None:
        self._answered = self._answered or Notifier()
        await self._answered.wait_until(lambda: not self.unfinished)

    async def probe(self) -> bool:
        if self._probing is None or self._probing.done():
            self._probing = self._loop.run_in_executor(None, self._backend.is_ready)
        done, _ = await asyncio.wait([self._probing], timeout=_PROBE_TIMEOUT_S)
        return bool(done) and done.pop().result()

    def running(self) -> list[Request]:
        """The requests that the model has been given, and has not finished. Any thread may ask."""
        return list(self._running)

    def submit(self, request: Request, respond: Respond) -> None:
        request.holder = self
        job = Job(request, respond, time.monotonic() - request.waited_s)
        # A request that can share no batch has nothing to wait for, if the model is idle.
        can_skip_queue = self._queue.is_plain and not (self._queued or self._running)
        if can_skip_queue and (instance := self._take_instance()):
            if request.root_request_id:
                self._join_siblings(job)
            self._announce_and_start(instance, [job], time.monotonic())
        else:
            self.enqueue(job)

    def enqueue(self, job: Job) -> None:
        try:
            if self.executions.stuck and not self.ready:
                raise RequestError(_STUCK, Code.UNAVAILABLE)
            timeout_s = self._queue.push(job)
        except RequestError as error:
            self._reject(job, Response(error=error.with_traceback(None)))
            return
        self._queued[job.request] = job
        if job.request.root_request_id:
            self._join_siblings(job)
        if len(self._running) == 1:  # It was alone, so it may be blocking the model's event loop.
            for running in list(self._running.values()):
                if running.stream is not None:
                    running.stream.wake()
        if timeout_s:
            left_s = timeout_s - job.request.waited_s
            job.timer = self._loop.call_later(left_s, self._time_out, job)
        self._dispatch_soon()

    def _join_siblings(self, job: Job) -> None:
        siblings = self._siblings.setdefault(job.request.root_request_id, set())
        first = next(iter(siblings), None)
        siblings.add(job)
        # A job that was alone may hold the instance until its reader has this job's response.
        if first is not None and len(siblings) == 2 and first.stream is not None:
            first.stream.wake()

    def _has_siblings(self, request: Request) -> bool:
        return len(self._siblings.get(request.root_request_id, ())) > 1

    def is_queued(self, request: Request) -> bool:
        return request in self._queued

    def withdraw(self, request: Request) -> None:
        """Give a request back to its caller, if it is still in the queue."""
        if (job := self._queued.get(request)) is not None:
            self._queue.remove(job)
            self._drop(job, not_started())

    def cancel(self, request: Request) -> None:
        now = time.monotonic()
        if (job := self._queued.get(request)) is not None:
            self._queue.remove(job)
            self._queue.client_left(job, now)
            self._drop(job, cancellation())
        elif (job := self._running.get(request)) is not None:
            if job.started - job.arrived > now - job.started:
                self._queue.client_left(job, now)
            self.on_cancel()
            if job.stream is not None:
                job.stream.wake()

    def acknowledge(self, request: Request) -> None:
        if (job := self._running.get(request)) is not None and job.stream is not None:
            job.stream.acknowledge()

    def _time_out(self, job: Job) -> None:
        job.timer = None
        if self._queue.time_out(job):
            self._drop(job, queue_timeout())

    def _drop(self, job: Job, response: Response) -> None:
        self._left_queue(job)
        self._reject(job, response)
        self._dispatch_soon()

    def _reject(self, job: Job, response: Response) -> None:
        """Answer a job that will not run."""
        self._running[job.request] = job
        if job.on_release is not None:
            job.on_release(job, response)
        self._answer(job, response)

    def _left_queue(self, job: Job) -> None:
        self._queued.pop(job.request, None)  # A filler for an empty slot was never there.
        if job.timer is not None:
            job.timer.cancel()
            job.timer = None

    def _dispatch_soon(self) -> None:
        """Dispatch after this turn of the loop, so that requests that came in it share a batch."""
        if self._idle and not self._dispatch_pending:
            self._dispatch_pending = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_pending = False
        if self._delay_timer is not None:
            self._delay_timer.cancel()
            self._delay_timer = None
        while self._queue and (instance := self._take_instance()):
            now = time.monotonic()
            batch = self._queue.take(now)
            if not isinstance(batch, list):
                self._idle.append(instance)
                self._delay_timer = self._loop.call_later(batch - now, self._dispatch)
                return
            for job in batch:
                self._left_queue(job)
            self._announce_and_start(instance, batch, now)

    def _announce_and_start(self, instance: Worker, batch: list[Job], now: float) -> None:
        for job in batch:
            self._running[job.request] = job
        announcing = self.announce(batch)
        if announcing is None and self.acquire is None:
            self._start(instance, batch, now)
        else:
            spawn(self._start_when_announced(instance, batch, announcing))

    def _start(self, instance: Worker, batch: list[Job], now: float) -> None:
        for job in batch:
            job.started = now
        self.executions.begin(instance, batch)
        instance.run(partial(self._execute, instance, batch), self._is_quick())

    def _is_quick(self) -> bool:
        """Whether the loop loses less by waiting for an execution than by running beside it."""
        is_alone = len(self._running) == 1 and not self._queued
        return self.executions.last_s < (_QUICK_WITHOUT_OVERLAP_S if is_alone else self._quick_s)

    async def _start_when_announced(
        self, instance: Worker, batch: list[Job], announcing: Awaitable[list[Job]] | None
    ) -> None:
        announced = batch if announcing is None else await announcing
        for job in batch:
            if job not in announced:
                self._answer(job, not_started())
        if announced and await self._has_resources(announced):
            self._start(instance, announced, time.monotonic())
        else:
            self._idle.append(instance)
            self._dispatch()

    async def _has_resources(self, batch: list[Job]) -> bool:
        """Wait for the rate limiter. If that fails, so does the batch."""
        try:
            if self.acquire is not None:
                await self.acquire(batch, self._queued.keys())
        except Exception as error:
            logger.exception("the rate limiter failed")
            cause = f"the rate limiter failed: {describe(error)}"
            for job in batch:
                self._reject(job, failure(cause, Code.INTERNAL))
            return False
        return True

    def _overran(self, batch: list[Job]) -> None:
        """Fail a batch that is past its timeout, and the queue too if no instance is left."""
        assert self._limit is not None
        cause = f"the model ran past its execution timeout of {self._limit.seconds:g} s"
        logger.error("%s", cause)
        for job in batch:
            job.timed_out = True
            job.request.cancel()
            self._answer(job, failure(cause, Code.UNAVAILABLE))
        self._limit.overrun()
        while self._queued and not self.ready:
            self._queue.remove(job := next(iter(self._queued.values())))
            self._drop(job, failure(_STUCK, Code.UNAVAILABLE))
        self._limit.readiness_changed()

    def _take_instance(self) -> Worker | None:
        try:
            return self._idle.pop()  # After a check, another thread could take the last one.
        except IndexError:
            return None

    # The Python API runs a request on the calling thread, while it holds an idle instance.

    def borrow_instance(self) -> Worker | None:
        return None if self._queued or self._limit or self.acquire else self._take_instance()

    def run_inline(self, request: Request, respond: Respond) -> None:
        now = time.monotonic()
        job = self._running[request] = Job(request, respond, now, now)
        try:
            (response,) = self._responses([job], Exception)
        except BaseException:
            del self._running[request]
            raise
        job.stages = stages.since(now)
        self._stats.counters.executed(self._rows([job]), job.stages)
        assert response is not None
        self._answer(job, response)

    def return_instance(self, instance: Worker) -> None:
        self._idle.append(instance)
        if self._queued:
            self._loop.call_soon_threadsafe(self._dispatch)

    def _responses(
        self, batch: list[Job], caught: type[BaseException]
    ) -> Sequence[Response | None]:
        try:
            return self._backend.execute(batch, self._open_stream)
        except RequestError as error:
            return [failure(str(error), error.code) for _ in batch]
        except caught as error:
            logger.exception("execute failed")
            return [failure(describe(error), Code.INTERNAL) for _ in batch]

    def _execute(self, instance: Worker, batch: list[Job]) -> None:
        responses = self._responses(batch, BaseException)  # Nothing may end the thread.
        took = stages.since(batch[0].started)
        is_streaming = responses[0] is None  # Its responses come from other threads.
        instance.report(partial(self._executed, instance, batch, responses, took), not is_streaming)

    def _open_stream(self, job: Job) -> Send:
        stream = job.stream
        if stream is None:
            deliver = partial(self._loop.call_soon_threadsafe, partial(self._answer, job))
            has_siblings = partial(self._has_siblings, job.request)
            stream = ResponseStream(job.request, deliver, has_siblings, lambda: self.unfinished > 1)
            job.stream = stream
        return stream.send

    def _executed(
        self,
        instance: Worker,
        batch: list[Job],
        responses: Sequence[Response | None],
        took: tuple[float, float, float],
    ) -> None:
        was_stuck = instance in self.executions.stuck
        self.executions.end(instance)
        if was_stuck and self._limit is not None:
            self._limit.readiness_changed()
        self._stats.counters.executed(self._rows(batch), took)
        answered = list(zip(batch, responses, strict=True))
        for job, response in answered:
            if job.on_release is not None:
                job.on_release(job, response)  # This queues the next request of its sequence.
        self._idle.append(instance)
        is_quick = self.executions.last_s < self._quick_s
        if self._queued and not is_quick:
            self._dispatch()  # The model must not wait while the answers are sent.
        for job, response in answered:
            if response is not None:
                job.stages = took
                self._answer(job, response)
        if self._queued and is_quick:
            self._dispatch()  # Its notice of the next batch then shares the answers' frame.

    def _rows(self, batch: list[Job]) -> int:
        if len(batch) > 1 or not self._stats.batched:
            return sum([job.rows for job in batch])
        return batch[0].request.rows

    def _answer(self, job: Job, response: Response) -> None:
        if job.request not in self._running:
            return
        if (error := response.error) is not None:
            response.error = RequestError(without_paths(str(error)), error.code)
        if response.final:
            del self._running[job.request]
            if job.started:
                input, infer, output = job.stages or (0, time.monotonic() - job.started, 0)
                response.timing = (job.started - job.arrived, input, infer, output, self._stats.gpu)
            if job.stream is not None:  # It refers back to the job.
                job.reader_wait_s, job.stream = job.stream.waited_s, None
            if siblings := self._siblings.get(job.request.root_request_id):
                siblings.discard(job)
                if not siblings:
                    del self._siblings[job.request.root_request_id]
            if self._answered is not None:  # `run_inline` comes here on its caller's thread.
                self._loop.call_soon_threadsafe(self._answered.notify)
        job.respond(response)
