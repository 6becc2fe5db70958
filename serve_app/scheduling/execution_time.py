"""Whether a model's next execution will be too quick to be worth another thread."""

import math

QUICK_S = 300e-6
"""The event loop may wait this long for an execution, which is a few wake-ups of a thread."""
QUICK_IN_A_POOL_S = 500e-6
"""And this long on a pool's shared threads, where several executions take one turn."""
QUICK_WITHOUT_OVERLAP_S = 3e-3
"""And this long if it could do little meanwhile: no other request is here, or the GIL is held."""

_LONGER_THAN_ANY_GIL_WAIT_S = 0.02
_MOST_RUNS_BETWEEN_TRIALS = 1024


class ExecutionTime:
    """An estimate of the next execution's time, from those before it.

    Beside other threads, a quick execution waits for the GIL and so seems slow. There its CPU time
    counts, and earns it a trial as a quick one. A model that waits for something else fails that
    trial, and gets the next ever later.
    """

    def __init__(self, quick_s: float, quick_alone_s: float) -> None:
        """`quick_alone_s` is the limit for the model's only request, and `quick_s` otherwise."""
        self._quick_s, self._quick_alone_s = quick_s, quick_alone_s
        self._expected_s = math.inf
        self._runs_between_trials = self._runs_until_trial = 1

    def is_quick(self, is_alone: bool) -> bool:
        return self._expected_s < (self._quick_alone_s if is_alone else self._quick_s)

    def note_quick_run(self, took_s: float) -> None:
        """One run that is slower, as by a collection of garbage, only doubles the estimate."""
        is_long = took_s > _LONGER_THAN_ANY_GIL_WAIT_S
        self._expected_s = took_s if is_long else min(took_s, 2 * self._expected_s)
        if self._expected_s >= self._quick_s:
            runs = min(2 * self._runs_between_trials, _MOST_RUNS_BETWEEN_TRIALS)
            self._runs_between_trials = self._runs_until_trial = runs
        elif self._runs_between_trials > 1:
            self._runs_between_trials -= 1

    def note_slow_run(self, took_s: float, cpu_s: float) -> None:
        self._expected_s = took_s
        if cpu_s < self._quick_s <= took_s <= _LONGER_THAN_ANY_GIL_WAIT_S:
            self._runs_until_trial -= 1
            if self._runs_until_trial <= 0:
                self._expected_s = cpu_s
