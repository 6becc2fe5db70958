"""Runs a model: takes batches from its queue, and gives each to an idle instance."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from threading import get_ident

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
from serve_app.core.offload import on_event_loop
from serve_app.core.tasks import Notifier, spawn
from serve_app.scheduling.execution_time import QUICK_S, QUICK_WITHOUT_OVERLAP_S, ExecutionTime
from serve_app.scheduling.executions import ExecutionCounters, Executions, TimeLimit
from serve_app.scheduling.instance import Worker, on_instance_thread
from serve_app.scheduling.job import BeforeStart, Executor, Job, Queue, Send
from serve_app.scheduling.response_stream import ResponseStream
from serve_app.telemetry import stages

_PROBE_TIMEOUT_S = 5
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
        estimate: ExecutionTime | None = None,
    ) -> None:
        self._estimate = estimate or ExecutionTime(QUICK_S, QUICK_WITHOUT_OVERLAP_S)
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
        self._has_lone_requests = False
        """Whether the last execution was quick, and of the only request that the model had."""
        self._delay_timer: asyncio.TimerHandle | None = None
        self._probing: asyncio.Future[bool] | None = None
        self._answered: Notifier | None = None
        self.on_cancel: Callable[[], None] = lambda: None
        """Called when a request that the model is running is cancelled."""
        self.before_start: list[BeforeStart] = []
        """What each batch passes, in this order, before it runs. That counts as queue time."""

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
        # If the model is idle, a request that will hardly share a batch has nothing to wait for.
        is_alone = self._queue.is_plain or (self._has_lone_requests and not self._queue.has_delay)
        if is_alone and not (self._queued or self._running) and (instance := self._take_instance()):
            if request.root_request_id:
                self._join_siblings(job)
            self._start(instance, [job], time.monotonic())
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
        if timeout_s:
            left_s = timeout_s - job.request.waited_s
            job.timer = self._loop.call_later(left_s, self._time_out, job)
        self._dispatch_soon()

    def _join_siblings(self, job: Job) -> None:
        self._siblings.setdefault(job.request.root_request_id, set()).add(job)

    def _has_siblings(self, request: Request) -> bool:
        return len(self._siblings.get(request.root_request_id, ())) > 1

    @property
    def queued(self) -> Collection[Request]:
        """A live view of the requests that wait."""
        return self._queued.keys()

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
            self._start(instance, batch, now)

    def _start(self, instance: Worker, batch: list[Job], now: float, passed: int = 0) -> None:
        """Run a batch, once it has passed `before_start`. It has `passed` that many so far."""
        for job in batch:
            self._running[job.request] = job
        for hook in self.before_start[passed:]:
            passed += 1
            if (waiting := hook(batch)) is not None:
                spawn(self._start_after(waiting, instance, batch, passed))
                return
        for job in batch:
            job.started = now
        self.executions.begin(instance, batch)
        is_quick = self._estimate.is_quick(len(self._running) == 1 and not self._queued)
        instance.run(partial(self._execute, instance, batch, is_quick), is_quick)

    async def _start_after(
        self, waiting: Awaitable[list[Job]], instance: Worker, batch: list[Job], passed: int
    ) -> None:
        error = None
        try:
            kept = await waiting
        except Exception as cause:
            kept, error = [], cause
        left_out = [job for job in batch if job not in kept]
        responses = _failures(error, left_out) if error else [not_started() for _ in left_out]
        for job, response in zip(left_out, responses, strict=True):
            self._reject(job, response)
        if kept:
            self._start(instance, kept, time.monotonic(), passed)
        else:
            self._idle.append(instance)
            self._dispatch()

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
        needs_loop = self._queued or self._limit or self.before_start
        return None if needs_loop else self._take_instance()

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
        except caught as error:
            return _failures(error, batch)

    def _execute(self, instance: Worker, batch: list[Job], is_quick: bool) -> None:
        began, cpu_began = time.monotonic(), 0 if is_quick else time.thread_time()
        batch[0].thread = get_ident()
        responses = self._responses(batch, BaseException)  # Nothing may end the thread.
        if is_quick:
            self._estimate.note_quick_run(time.monotonic() - began)
        else:
            self._estimate.note_slow_run(time.monotonic() - began, time.thread_time() - cpu_began)
        took = stages.since(batch[0].started)
        is_streaming = responses[0] is None  # Its responses come from other threads.
        instance.report(partial(self._executed, instance, batch, responses, took), not is_streaming)

    def _open_stream(self, job: Job) -> Send:
        stream = job.stream
        if stream is None:
            deliver = partial(self._loop.call_soon_threadsafe, partial(self._answer, job))
            has_siblings = partial(self._has_siblings, job.request)
            stream = ResponseStream(job.request, deliver, has_siblings, self._holds_up_others)
            job.stream = stream
        return stream.send

    def _holds_up_others(self) -> bool:
        """Whether other requests need the calling thread: a model's loop, or an instance."""
        if on_event_loop():
            return self.unfinished > 1
        return on_instance_thread() and bool(self._queued) and not self._idle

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
        self._has_lone_requests = self.unfinished == 1 and self._estimate.is_quick(is_alone=True)
        is_quick = self._estimate.is_quick(is_alone=False)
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


def _failures(error: BaseException, batch: list[Job]) -> list[Response]:
    """The answers for a batch that raised, before its start or in its execution."""
    if isinstance(error, RequestError):
        return [failure(str(error), error.code) for _ in batch]
    logger.error("execute failed", exc_info=error)
    return [failure(describe(error), Code.INTERNAL) for _ in batch]
