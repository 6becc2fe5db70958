"""A loaded version in a pool, as a servable. A request for it loads it if it is not resident."""

import asyncio
import time
from typing import Protocol

from serve_app.config.model_config import ModelConfig
from serve_app.control.model_runner import ModelRunner
from serve_app.control.pools.registration import Registration
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.log import without_paths
from serve_app.core.messages import ONLY_IF_OPEN, Request, Respond, failure
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.executions import Executions
from serve_app.scheduling.job import BeforeStart, Job
from serve_app.scheduling.pending_requests import PendingRequests, queue_policies
from serve_app.scheduling.sequences import SequenceBatcher

_RETRY_AFTER_S = 5
"""After a failed load, requests get its error for this long, and do not start another."""
_HELD_CHECK_S = 0.05
_NO_EXECUTIONS = Executions(None, lambda batch: None)


class _Pool(Protocol):
    def note_use(self, model: "PooledModel") -> None: ...

    async def load_on_request(self, model: "PooledModel") -> None: ...


class PooledModel:
    ready = True
    """It always takes requests. One that cannot load fails its `probe`, and only that."""

    def __init__(self, registration: Registration, pool: _Pool) -> None:
        self.registration = registration
        self.runner: ModelRunner | None = None
        self.loading: asyncio.Task[None] | None = None
        self.unloading: asyncio.Task[None] | None = None
        self.nbytes = 0
        """The memory that it took when it last loaded."""
        self.failure = ""
        """Why its last load failed."""
        self.refusal = ""
        """Why it will not be loaded again."""
        self.is_replacement = False
        """Whether its process took the place of one that had this model."""
        self.announce: BeforeStart = lambda batch: None
        """Tells a batch's callers that it starts. It outlasts each of the model's schedulers."""
        self._pool = pool
        self._failed_at = 0.0
        self._held = PendingRequests[Job](self._new_queue, self._load)

    def submit(self, request: Request, respond: Respond) -> None:
        if self.runner is not None:
            self._pool.note_use(self)
            self.runner.servable.submit(request, respond)
        elif request.flags & ONLY_IF_OPEN and request.correlation_id not in self._held.sequences:
            respond(failure("", Code.NOT_OPEN_HERE))  # It would be in memory if it had a sequence.
        elif self._is_unavailable():
            respond(failure(self._why_unavailable(), Code.UNAVAILABLE))
        else:
            self._held.hold(Job(request, respond, time.monotonic() - request.waited_s))

    def _is_unavailable(self) -> bool:
        has_just_failed = self.failure and time.monotonic() < self._failed_at + _RETRY_AFTER_S
        return bool(self.refusal or has_just_failed)

    async def completed_config(self) -> ModelConfig:
        """Load it as a request would, and give its config. Raises RequestError."""
        while self.runner is None:
            if self._is_unavailable():
                raise RequestError(self._why_unavailable(), Code.UNAVAILABLE)
            await self._load()
        return self.runner.config

    def _new_queue(self) -> BatchQueue:
        source = self.registration.source()
        return BatchQueue(queue_policies(source.config), source.options)

    async def _load(self) -> None:
        try:
            await self._pool.load_on_request(self)
        except LoadError:
            raise RequestError(self._why_unavailable(), Code.UNAVAILABLE) from None

    def _why_unavailable(self) -> str:
        cause = self.refusal or f"it failed to load: {without_paths(self.failure)}"
        return f"model {self.registration.id.name!r} is unavailable: {cause}"

    def loaded(self, runner: ModelRunner) -> None:
        self.runner, self.failure = runner, ""
        runner.scheduler.before_start.insert(0, lambda batch: self.announce(batch))
        if isinstance(runner.servable, SequenceBatcher):
            runner.servable.is_replacement = self.is_replacement
        for job in self._held.take_all():
            job.request.waited_s = time.monotonic() - job.arrived
            runner.servable.submit(job.request, job.respond)

    def failed(self, cause: str) -> None:
        self.failure, self._failed_at = cause, time.monotonic()

    def refuse(self, cause: str) -> None:
        self.refusal = cause
        if self.loading is not None:
            self.loading.cancel()
        self._held.reject_all(self._why_unavailable())

    async def probe(self) -> bool:
        if self.runner is None:
            return not (self.refusal or self.failure)
        return not self.runner.backend.has_readiness or await self.runner.servable.probe()

    @property
    def pending(self) -> int:
        return self.runner.servable.pending if self.runner else len(self._held)

    async def _none_held(self) -> None:
        while self._held:
            await asyncio.sleep(_HELD_CHECK_S)

    async def drained(self) -> None:
        await self._none_held()
        if self.runner is not None:
            await self.runner.servable.drained()

    async def sequences_ended(self) -> None:
        await self._none_held()
        if self.runner is not None:
            await self.runner.sequences_ended()

    # What a link asks of a scheduler.

    @property
    def executions(self) -> Executions:
        return self.runner.scheduler.executions if self.runner else _NO_EXECUTIONS

    @property
    def has_idle_instance(self) -> bool:
        return self.runner is None or self.runner.scheduler.has_idle_instance

    def withdraw(self, request: Request) -> None:
        if self.runner is not None:
            self.runner.scheduler.withdraw(request)
        else:
            self._held.withdraw(request)
