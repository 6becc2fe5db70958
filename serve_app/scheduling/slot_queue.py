"""The direct strategy for sequences: each has a row of the batch to itself."""

from collections.abc import Callable

from serve_app.config.model_config import ModelConfig
from serve_app.core.messages import Request
from serve_app.scheduling.job import Job


class SlotQueue:
    """The next job of each slot. It holds at most one for each, and refuses none."""

    is_plain = False
    has_delay = True

    def __init__(self, config: ModelConfig, filler: Callable[[Request], Request]) -> None:
        direct = config.sequence_batching.direct
        self._filler = filler
        self._ragged = {entry.name for entry in config.input if entry.allow_ragged_batch}
        self._delay_s: float = direct.max_queue_delay_microseconds / 1e6
        self._enough: float = direct.minimum_slot_utilization * max(1, config.max_batch_size)
        self._jobs: dict[int, Job] = {}  # By slot, oldest first.

    def __len__(self) -> int:
        return len(self._jobs)

    def push(self, job: Job) -> float:
        inputs = job.request.inputs.items()
        job.shape = frozenset((n, None if n in self._ragged else t.shape) for n, t in inputs)
        self._jobs[job.slot] = job
        return 0

    def remove(self, job: Job) -> None:
        del self._jobs[job.slot]

    def client_left(self, job: Job, now: float) -> None:
        pass

    def time_out(self, job: Job) -> bool:
        return False

    def take(self, now: float) -> list[Job] | float:
        oldest = next(iter(self._jobs.values()))
        ready = {slot: job for slot, job in self._jobs.items() if job.shape == oldest.shape}
        due = oldest.arrived + self._delay_s
        if len(ready) < self._enough - 1e-3 and now < due:
            return due
        for job in ready.values():
            self.remove(job)
        return [
            ready.get(slot) or Job(self._filler(oldest.request), lambda response: None, now)
            for slot in range(max(ready) + 1)
        ]
