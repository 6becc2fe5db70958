"""The requests that wait for a model, and which of them run next. No clock, no I/O."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from serve_app.config.model_config import ModelConfig
from serve_app.config.serve_options import ServeOptions
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request
from serve_app.core.tensors import byte_size
from serve_app.scheduling.job import Job
from serve_app.scheduling.padding import Padding
from serve_app.scheduling.patience import Patience


class Policy(NamedTuple):
    """A priority level's `ModelQueuePolicy`."""

    max_size: int
    timeout_us: int
    overridable: bool
    delay: bool

    @classmethod
    def read(cls, given: Any) -> "Policy":
        return cls(
            given.max_queue_size,
            given.default_timeout_microseconds,
            given.allow_timeout_override,
            given.timeout_action == given.DELAY,
        )


class _JobQueue:
    """Jobs by rank, then by arrival. Any of them can leave at no cost."""

    __slots__ = ("_ranks",)

    def __init__(self) -> None:
        self._ranks: dict[tuple[int, bool], OrderedDict[Job, None]] = {}

    def add(self, job: Job) -> None:
        jobs = self._ranks.get(job.rank)
        if jobs is None:
            jobs = self._ranks[job.rank] = OrderedDict()
        jobs[job] = None

    def remove(self, job: Job) -> None:
        jobs = self._ranks[job.rank]
        del jobs[job]
        if not jobs:
            del self._ranks[job.rank]

    def first(self) -> Job:
        return next(iter(self._ranks[min(self._ranks)]))

    def __iter__(self) -> Iterator[Job]:
        for rank in sorted(self._ranks):
            yield from self._ranks[rank]

    def newest_first(self) -> Iterator[Job]:
        """Still by rank, but with the order reversed within each."""
        for rank in sorted(self._ranks):
            yield from reversed(self._ranks[rank])


@dataclass(slots=True)
class _Group:
    """The jobs of one shape."""

    jobs: _JobQueue = field(default_factory=_JobQueue)
    rows: int = 0


class BatchQueue:
    """The dynamic batcher. Unlike Triton's, it batches requests of one shape past those of others.

    Without `dynamic_batching` it is a plain queue, and every batch is one request. While clients
    give up waiting, the newest requests go first, unless the config asks for their order.
    """

    def __init__(
        self, config: ModelConfig, options: ServeOptions, padding: Padding | None = None
    ) -> None:
        batching = config.dynamic_batching
        self._model: str = config.name
        self._options = options
        self._padding = padding
        self._max_rows: int = config.max_batch_size if config.HasField("dynamic_batching") else 0
        self.is_plain = not self._max_rows
        self._preferred = frozenset(batching.preferred_batch_size or [self._max_rows])
        self._fewest_rows, self._most_rows = min(self._preferred), max(self._preferred)
        self._delay_s: float = batching.max_queue_delay_microseconds / 1e6 if self._max_rows else 0
        self.has_delay = bool(self._delay_s)
        self._levels: int = batching.priority_levels
        self._default_level: int = batching.default_priority_level if self._levels else 0
        self._default_policy = Policy.read(batching.default_queue_policy)
        self._policies = {k: Policy.read(v) for k, v in batching.priority_queue_policy.items()}
        self._keeps_order = batching.preserve_ordering or config.HasField("sequence_batching")
        self._patience: Patience | None = None
        # The inputs in which two requests can differ, and whether their shapes must agree.
        self._varying_inputs = [
            (entry.name, not entry.allow_ragged_batch)
            for entry in config.input
            if entry.optional or (-1 in entry.dims and not entry.allow_ragged_batch)
        ]

        self._jobs = _JobQueue()
        self._groups: dict[Hashable, _Group] = {}  # Empty if all requests are alike.
        self._full: OrderedDict[Hashable, _Group] = OrderedDict()  # Groups that need not wait.
        self._sizes: defaultdict[int, int] = defaultdict(int)
        self._count = self._bytes = 0

    def __len__(self) -> int:
        return self._count

    def push(self, job: Job) -> float:
        """Admit a job, or raise. Returns the seconds that it may wait; 0 for no limit."""
        request = job.request
        level = request.priority if 0 < request.priority <= self._levels else self._default_level
        policy = self._policies.get(level, self._default_policy)
        job.rank = (level, False)
        job.nbytes = 0
        for tensor in request.inputs.values():
            job.nbytes += byte_size(tensor)
            if self._max_rows:
                job.rows = tensor.shape[0]
        if self._varying_inputs and self._max_rows:
            job.shape = self._shape_of(request)
        self._check_room(job, policy)
        self._add(job)
        timeout_us = policy.timeout_us
        if request.timeout_us and policy.overridable:
            timeout_us = min(request.timeout_us, timeout_us or request.timeout_us)
        return timeout_us / 1e6

    def _shape_of(self, request: Request) -> Hashable:
        inputs = request.inputs
        shapes = {
            name: inputs[name].shape[1:] if must_agree else ()
            for name, must_agree in self._varying_inputs
            if name in inputs
        }
        if self._padding is not None and self._padding.length(request) is not None:
            for name, axis in self._padding.axes.items():
                if name in shapes:
                    shapes[name] = (*shapes[name][: axis - 1], -1, *shapes[name][axis:])
        return tuple(shapes.items())

    def _check_room(self, job: Job, policy: Policy) -> None:
        if policy.max_size and self._sizes[job.rank[0]] >= policy.max_size:
            limit = f"max_queue_size, {policy.max_size}"
        elif not policy.max_size and self._count >= self._options.max_queued_requests:
            limit = f"max_queued_requests, {self._options.max_queued_requests}"
        elif self._count and self._bytes + job.nbytes > self._options.max_queued_bytes:
            limit = f"max_queued_bytes, {self._options.max_queued_bytes}"
        else:
            return
        raise RequestError(f"the queue of {self._model!r} is full ({limit})", Code.UNAVAILABLE)

    def _add(self, job: Job) -> None:
        if self._varying_inputs:
            group = self._groups.get(job.shape)
            if group is None:
                group = self._groups[job.shape] = _Group()
            group.jobs.add(job)
            group.rows += job.rows
            if self._delay_s and group.rows >= self._fewest_rows:
                self._full[job.shape] = group
        self._jobs.add(job)
        self._sizes[job.rank[0]] += 1
        self._count += 1
        self._bytes += job.nbytes

    def remove(self, job: Job) -> None:
        if self._varying_inputs:
            group = self._groups[job.shape]
            group.jobs.remove(job)
            group.rows -= job.rows
            if self._delay_s and group.rows < self._fewest_rows:
                self._full.pop(job.shape, None)
            if not group.rows:
                del self._groups[job.shape]
        self._jobs.remove(job)
        self._sizes[job.rank[0]] -= 1
        self._count -= 1
        self._bytes -= job.nbytes

    def client_left(self, job: Job, now: float) -> None:
        """Note that a job's client gave up, after the job had spent most of its time here."""
        if not self._keeps_order:
            self._patience = self._patience or Patience()
            self._patience.gave_up(now - job.arrived, now)

    def _is_overloaded(self, patience: Patience, now: float) -> bool:
        if not patience.is_known(now):
            return False
        oldest, newest = self._jobs.first(), next(self._jobs.newest_first())
        return patience.favors_newest(now - oldest.arrived, now - newest.arrived)

    def time_out(self, job: Job) -> bool:
        """Apply the job's `timeout_action`. Returns whether that removed it."""
        self.remove(job)
        level = job.rank[0]
        if not self._policies.get(level, self._default_policy).delay:
            return True
        job.rank = (level, True)
        self._add(job)
        return False

    def take(self, now: float) -> list[Job] | float:
        """Remove and return the next batch, or the time when one is due. There must be a job."""
        newest_first = self._patience is not None and self._is_overloaded(self._patience, now)
        first = next(self._jobs.newest_first()) if newest_first else self._jobs.first()
        if not self._max_rows or (self._count == 1 and not self._delay_s):
            self.remove(first)
            return [first]
        jobs = self._groups[first.shape].jobs if self._varying_inputs else self._jobs
        batch = self._form_batch(jobs.newest_first() if newest_first else jobs, now)
        if isinstance(batch, float):  # A full batch of another shape need not wait for this one.
            candidates = (self._form_batch(group.jobs, now) for group in self._full.values())
            batch = next((other for other in candidates if isinstance(other, list)), batch)
        if isinstance(batch, list):
            if self._padding is not None:
                batch = self._padding.narrow(batch)
            for job in batch:
                self.remove(job)
        return batch

    def _form_batch(self, jobs: Iterable[Job], now: float) -> list[Job] | float:
        """The batch that the first of these jobs make now, or the time at which one is due."""
        batch: list[Job] = []
        rows = 0
        preferred = 0  # How many jobs make the best preferred size.
        oldest, cannot_grow = now, False
        for job in jobs:
            if batch and not preferred and rows + job.rows > self._most_rows:
                preferred = len(batch)
            if rows + job.rows > self._max_rows:
                cannot_grow = True
                break
            batch.append(job)
            rows += job.rows
            oldest = min(oldest, job.arrived)
            if rows in self._preferred:
                preferred = len(batch)
        due = oldest + self._delay_s
        overdue = self._delay_s and (now >= due or batch[0].skipped)
        if preferred and not overdue:
            return batch[:preferred]
        if overdue or cannot_grow or rows >= self._most_rows or not self._delay_s:
            return batch
        return due
