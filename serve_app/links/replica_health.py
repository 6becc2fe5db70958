"""What one caller has seen of one replica, and whether its failures are its own.

A replica is judged only against the model's other replicas, which get the same kind of requests.
So bad input, which they all reject, counts against none of them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.core.messages import Timing

_UNLIKELY = 1e-6
"""A run of failures is the replica's own if bad input would cause it with a smaller chance."""
_NEWEST_WEIGHT = 0.05
"""The weight of the latest request in a failure rate, and the least rate that is assumed."""


@dataclass(slots=True)
class ReplicaHealth:
    progress_at: float = 0
    """When it last sent a response, or said that it is not blocked."""
    stalled: bool = False
    """Whether the model makes no progress there."""
    is_silent: bool = False
    """Whether its whole process does not answer, as this model or a neighbour has found."""
    execution_s: float = 0
    """How long its latest execution took."""
    answers: int = 0
    failures: int = 0
    failures_in_a_row: int = 0
    failure_rate: float = 0

    def progressed(self) -> None:
        self.progress_at = time.monotonic()
        self.stalled = False

    def executed(self, timing: Timing | None, failed: bool) -> None:
        self.progress_at, self.stalled = time.monotonic(), False
        self.answers += 1
        self.failure_rate += (failed - self.failure_rate) * _NEWEST_WEIGHT
        if failed:
            self.failures += 1
            self.failures_in_a_row += 1
        else:
            self.failures_in_a_row = 0
        if timing is not None:
            self.execution_s = timing[2]

    def fails_alone(self, others: Sequence["ReplicaHealth"]) -> bool:
        """Whether it keeps failing, far more than the best of the others."""
        rate = min((other.failure_rate for other in others), default=1)
        return is_unlikely(self.failures_in_a_row, max(rate, _NEWEST_WEIGHT))


def is_unlikely(failures_in_a_row: int, failure_rate: float) -> bool:
    return failure_rate**failures_in_a_row < _UNLIKELY
