"""Runs a model: takes batches from its queue, and gives each to an idle instance."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from serve_app.backends.base import Backend
from serve_app.errors import Code, RequestError, describe
from serve_app.log import logger
from serve_app.messages import Request, Respond, Response, failure
from serve_app.scheduling.batch_queue import BatchQueue, Job


class Instance:
    """A thread that runs a model, so that the event loop never does."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.run = self._work.put
        threading.Thread(target=self._serve, name="instance", daemon=True).start()

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            work()
            del work  # It holds the last batch's tensors.

    def stop(self) -> None:
        self._work.put(None)


class Scheduler:
    """All but `_execute` runs on the event loop."""

    def __init__(self, waiting: BatchQueue, backend: Backend, instances: list[Instance]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = waiting
        self._backend = backend
        self._idle = list(instances)
        self._queued: dict[Request, Job] = {}
        self._dispatch_pending = False
        self._delay_timer: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> bool:
        return True

    def submit(self, request: Request, respond: Respond) -> None:
        job = Job(request, respond, time.monotonic())
        try:
            timeout_s = self._queue.push(job)
        except RequestError as error:
            respond(Response(error=error.with_traceback(None)))
            return
        self._queued[request] = job
        request.holder = self
        if timeout_s:
            job.timer = self._loop.call_later(timeout_s, self._time_out, job)
        self._dispatch_soon()

    def cancel(self, request: Request) -> None:
        if (job := self._queued.get(request)) is not None:
            self._queue.remove(job)
            self._drop(job, failure("the request was cancelled", Code.CANCELLED))

    def _time_out(self, job: Job) -> None:
        job.timer = None
        if self._queue.time_out(job):
            self._drop(job, failure("the request timed out in the queue", Code.UNAVAILABLE))

    def _drop(self, job: Job, response: Response) -> None:
        self._left_queue(job)
        job.respond(response)
        self._dispatch_soon()

    def _left_queue(self, job: Job) -> None:
        del self._queued[job.request]
        if job.timer is not None:
            job.timer.cancel()
            job.timer = None

    def _dispatch_soon(self) -> None:
        """Not at once, so that requests which arrive together share a batch."""
        if self._idle and not self._dispatch_pending:
            self._dispatch_pending = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_pending = False
        if self._delay_timer is not None:
            self._delay_timer.cancel()
            self._delay_timer = None
        while self._idle and self._queue:
            now = time.monotonic()
            batch = self._queue.take(now)
            if not isinstance(batch, list):
                self._delay_timer = self._loop.call_later(batch - now, self._dispatch)
                return
            for job in batch:
                self._left_queue(job)
            instance = self._idle.pop()
            instance.run(partial(self._execute, instance, batch))

    def _execute(self, instance: Instance, batch: list[Job]) -> None:
        try:
            responses = self._backend.execute([job.request for job in batch])
        except RequestError as error:
            responses = [failure(str(error), error.code) for _ in batch]
        except BaseException as error:  # Even sys.exit() in a model must not end the thread.
            logger.exception("execute failed")
            responses = [failure(describe(error), Code.INTERNAL) for _ in batch]
        self._loop.call_soon_threadsafe(self._executed, instance, batch, responses)

    def _executed(self, instance: Instance, batch: list[Job], responses: list[Response]) -> None:
        self._idle.append(instance)
        self._dispatch()
        for job, response in zip(batch, responses, strict=True):
            job.respond(response)
