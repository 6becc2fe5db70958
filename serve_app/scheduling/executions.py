"""What a model's instances are running, how long that takes, and the timeout on it."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from serve_app.scheduling.instance import Worker
from serve_app.scheduling.job import Job
from serve_app.telemetry.recorder import ModelCounters

_CHECK_S = 0.05


class ExecutionCounters(NamedTuple):
    """Where a scheduler counts its executions."""

    counters: ModelCounters
    gpu: str
    batched: bool


class TimeLimit(NamedTuple):
    """The execution timeout. A thread that overruns it cannot be stopped, only abandoned."""

    seconds: float
    overrun: Callable[[], None]
    readiness_changed: Callable[[], None] = lambda: None


class Executions:
    """It is used on the event loop only."""

    def __init__(self, timeout_s: float | None, overran: Callable[[list[Job]], None]) -> None:
        """`overran` gets each batch that passes the timeout. Its instance is then `stuck`."""
        self.timeout_s = timeout_s
        self._overran = overran
        self._deadlines: dict[Worker, asyncio.TimerHandle] = {}
        self.running: dict[Worker, list[Job]] = {}
        """Each busy instance's batch, oldest first."""
        self.stuck: set[Worker] = set()
        self.finished = 0
        self.last_finished_at = 0.0
        self.last_s = 0.0
        self.longest_s = 0.0

    def begin(self, instance: Worker, batch: list[Job]) -> None:
        self.running[instance] = batch
        if self.timeout_s:
            self._check_time(instance, self.timeout_s)

    def end(self, instance: Worker) -> None:
        batch = self.running.pop(instance)
        self.finished += 1
        self.last_finished_at = time.monotonic()
        self.last_s = self.last_finished_at - batch[0].started
        if self.last_s > self.longest_s:
            self.longest_s = self.last_s
        if self.timeout_s:
            self._deadlines.pop(instance).cancel()
            self.stuck.discard(instance)

    def _check_time(self, instance: Worker, timeout_s: float) -> None:
        """Time spent waiting for a stream's reader does not count."""
        batch = self.running[instance]
        for job in batch:
            if (stream := job.stream) is not None:
                job.reader_wait_s = stream.waited_s
        excused_s = sum(job.reader_wait_s for job in batch)
        left_s = batch[0].started + timeout_s + excused_s - time.monotonic()
        if left_s > 0 or instance not in self._deadlines:
            self._deadlines[instance] = asyncio.get_running_loop().call_later(
                max(left_s, _CHECK_S), self._check_time, instance, timeout_s
            )
        else:
            self.stuck.add(instance)
            self._overran(batch)
