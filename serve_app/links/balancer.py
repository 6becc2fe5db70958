"""Chooses among the replicas of one loaded version, and avoids those that fail or stall."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from serve_app.links.connection import Connection
from serve_app.links.replica_health import is_unlikely

_REVIEW_PERIOD_S = 0.25
_STALLED_S = 1
_STALLED_EXECUTIONS = 4
"""A stalled replica has also been silent for this many of another replica's executions."""
_TRIAL_PERIOD_S = 0.5
_LONGEST_TRIAL_PERIOD_S = 30
_FEWEST_TRIALS = 5
_random = random.Random()  # Models seed the shared one.


@dataclass
class _Ejection:
    """A failing replica, which gets only a trial request now and then."""

    counts: dict[Connection, tuple[int, int]]
    """Each replica's counts of answers and failures when this one was ejected."""
    next_trial_at: float
    next_trial_after: int
    """The others must have answered this many by then, so that they are tested too."""
    period_s: float = _TRIAL_PERIOD_S
    trials: int = 0


class Balancer:
    needs_every_replica = False

    def __init__(self, watches: bool, report_failing: Callable[[str], None]) -> None:
        """With `watches`, it avoids sick replicas. It reports one that fails all its trials."""
        self._watches = watches
        self._report_failing = report_failing
        self.connections: dict[str, Connection] = {}
        self.usable: list[Connection] = []
        self._ejected: dict[Connection, _Ejection] = {}
        self._trial: Connection | None = None
        self._needs_timer = False
        self._timer: asyncio.TimerHandle | None = None

    def choose(self) -> Connection | None:
        """The usable replica with the fewest requests from this caller."""
        if self._needs_timer:
            self._start_timer()
        if self._trial is not None:
            trial, self._trial = self._trial, None
            return trial
        best = None
        for candidate in self.usable:
            if best is None or len(candidate.calls) < len(best.calls):
                best = candidate
        return best

    def add(self, connection: Connection) -> None:
        connections = [*self.connections.values(), connection]
        _random.shuffle(connections)
        connections.sort(key=self._order)
        self.connections = {each.id: each for each in connections}
        self.update()
        self._start_timer()

    def _order(self, connection: Connection) -> Any:
        """Of equally busy replicas the first wins: one on this node, but not every caller's."""
        return not connection.is_local

    def remove(self, connection: Connection) -> None:
        del self.connections[connection.id]
        self._ejected.pop(connection, None)
        self.update()

    def update(self) -> None:
        """Decide anew which replicas are usable. If all are sick, all are."""
        everyone = list(self.connections.values())
        for connection in everyone if self._watches else ():
            if not self._fails_alone(connection):
                self._ejected.pop(connection, None)
            elif connection not in self._ejected:
                counts = {each: (each.health.answers, each.health.failures) for each in everyone}
                self._ejected[connection] = _Ejection(counts, time.monotonic() + _TRIAL_PERIOD_S, 2)
        answering = (x for x in everyone if not (x.health.stalled or x.health.is_silent))
        self.usable = [each for each in answering if each not in self._ejected] or everyone
        if self._trial not in self._ejected:
            self._trial = None

    def _fails_alone(self, connection: Connection) -> bool:
        if not connection.health.failures_in_a_row:
            return False
        others = [each.health for each in self.connections.values() if each is not connection]
        return connection.health.fails_alone(others)

    # The review runs only while there are requests, and replicas to compare.

    def _start_timer(self) -> None:
        self._needs_timer = False
        if self._timer is None and self._watches and len(self.connections) > 1:
            self._timer = asyncio.get_running_loop().call_later(_REVIEW_PERIOD_S, self._review)

    def _review(self) -> None:
        self._timer = None
        now = time.monotonic()
        everyone = list(self.connections.values())
        for connection in everyone:
            self._check_stalled(connection, now)
        self.update()
        for connection, ejection in self._ejected.items():
            self._try_again(connection, ejection, now)
        for connection in everyone:
            if connection.health.stalled and connection not in self.usable:
                connection.recall(connection.calls.values())
        self._share_backlog(now)
        if any(each.calls or each.health.stalled for each in everyone):
            self._start_timer()
        else:
            self._needs_timer = True

    def _check_stalled(self, connection: Connection, now: float) -> None:
        silent_s = connection.silent_s(now)
        if connection.health.stalled or silent_s > _STALLED_S / 2:
            connection.ping()
        if silent_s > _STALLED_S and self._another_does_better(silent_s, now):
            connection.health.stalled = True

    def _another_does_better(self, silent_s: float, now: float) -> bool:
        return any(_outpaces(each, silent_s, now) for each in self.usable)

    def _try_again(self, connection: Connection, ejection: _Ejection, now: float) -> None:
        """Give an ejected replica its next trial, and report it once it has failed enough."""
        answers = failures = 0
        for other in self.connections.values():
            if other not in self._ejected:
                answers_before, failures_before = ejection.counts.get(other, (0, 0))
                answers += other.health.answers - answers_before
                failures += other.health.failures - failures_before
        if now < ejection.next_trial_at or answers < ejection.next_trial_after or self._trial:
            return
        trials = min(ejection.trials, connection.health.failures - ejection.counts[connection][1])
        if trials >= _FEWEST_TRIALS and is_unlikely(trials, (failures + 1) / (answers + 2)):
            self._report_failing(connection.id)
            ejection.period_s = min(2 * ejection.period_s, _LONGEST_TRIAL_PERIOD_S)
        ejection.trials += 1
        ejection.next_trial_at = now + ejection.period_s
        # At random, so that trials cannot keep step with a client whose every nth request is bad.
        ejection.next_trial_after = answers + _random.randint(2, 6)
        self._trial = connection

    def _share_backlog(self, now: float) -> None:
        """Recall queued requests from the busiest replica, if another is idle."""
        if any(not each.calls for each in self.usable):
            busiest = max(self.usable, key=lambda each: len(each.calls))
            queued = (each for each in busiest.calls.values() if each.standby)
            busiest.recall([each for each in queued if now - each.sent > _REVIEW_PERIOD_S][::2])


def _outpaces(other: Connection, silent_s: float, now: float) -> bool:
    """Whether a replica is working, and quickly, while another has been silent for `silent_s`."""
    has_answered = other.health.answers and now - other.health.progress_at < silent_s
    is_quick = other.health.execution_s * _STALLED_EXECUTIONS < silent_s
    return bool(has_answered) and is_quick and other.silent_s(now) < _STALLED_S
