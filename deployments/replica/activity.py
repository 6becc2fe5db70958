"""What a replica's models are doing, from which the manager tells whether one is stuck."""

import math
import threading
import time

import psutil

from deployments.discovery.control_protocol import Activity
from serve_app.control.model_runner import ModelRunner
from serve_app.control.pools.pool import ModelPool

_MOST_IDLE_MODELS = 64
_WORTH_MEASURING_S = 1
_SERVERS_THREADS = ("instance", "loop")


class ActivityMeter:
    def __init__(self) -> None:
        self._cpu_s: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, pool: ModelPool) -> dict[str, Activity]:
        """By `load_id`, for the models that are running and those that were used last."""
        activities, cores = {}, None
        for place, (load_id, model) in enumerate(pool.resident()):
            if place < _MOST_IDLE_MODELS or model.scheduler.executions.running:
                activity = activities[load_id] = _activity(model)
                if activity.running_s > _WORTH_MEASURING_S:
                    cores = self._cores_by_thread() if cores is None else cores
                    activities[load_id] = activity._replace(cpu=_cores_of(model, cores))
        if cores is None:
            self._cpu_s = {}
        return activities

    def _cores_by_thread(self) -> dict[int, float]:
        """Since the last call. It is empty for the first."""
        before, since, self._read_at = self._cpu_s, self._read_at, time.monotonic()
        self._cpu_s = {x.id: x.user_time + x.system_time for x in psutil.Process().threads()}
        period_s = self._read_at - since
        return {id: (s - before.get(id, 0)) / period_s for id, s in self._cpu_s.items() if before}


def _activity(model: ModelRunner) -> Activity:
    executions, now = model.scheduler.executions, time.monotonic()
    oldest = next(iter(executions.running.values()), [])
    return Activity(
        running_s=now - oldest[0].started if oldest else 0,
        abandoned=all(job.request.cancelled for job in oldest),
        waits_for_others=model.calls.awaits_responses or any(job.stream for job in oldest),
        cpu=math.inf,
        executions=executions.finished,
        longest_s=executions.longest_s,
        last_finished_s=now - executions.last_finished_at,
        has_timeout=bool(executions.timeout_s),
    )


def _cores_of(model: ModelRunner, cores: dict[int, float]) -> float:
    """What its oldest execution may be using: every thread but those of other executions."""
    own = next(iter(model.scheduler.executions.running.values()))[0].thread
    threads = (each for each in threading.enumerate() if each.name in _SERVERS_THREADS)
    others = {each.native_id for each in threads if each.ident != own}
    return sum(used for id, used in cores.items() if id not in others) if cores else math.inf
