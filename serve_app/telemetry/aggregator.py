"""The server's metrics, summed from each process's reports. It can be pickled for a successor.

Prometheus scrapes every node that has an ingress, and queries add those up. So each count is
added under exactly one such node, its *target*, and stays there: no target's series ever falls.
"""

import time
from dataclasses import dataclass, field

from serve_app.telemetry.counts import LAST, Counts, CustomMetric, MetricsReport, add

_FORGET_AFTER_S = 3600
"""How long to remember an absent process. It may return, and must not be counted twice."""


@dataclass
class _Process:
    node: str
    pending: Counts = field(default_factory=dict)
    merged: Counts = field(default_factory=dict)
    gauges: Counts = field(default_factory=dict)
    absent_since: float | None = None


@dataclass
class MetricsAggregator:
    counters: dict[str, Counts] = field(default_factory=dict)
    """The totals of each target."""
    _processes: dict[str, _Process] = field(default_factory=dict)

    def receive(self, process: str, node: str, report: MetricsReport) -> None:
        known = self._processes.setdefault(process, _Process(node))
        known.pending |= report.counters
        known.gauges = report.gauges
        known.absent_since = None

    def update_members(self, present: set[str]) -> None:
        now = time.time()
        for id, process in list(self._processes.items()):
            if id not in present:
                process.gauges = {}
                process.absent_since = process.absent_since or now
                if now - process.absent_since > _FORGET_AFTER_S and not process.pending:
                    del self._processes[id]

    def merge_pending(self, targets: list[str]) -> bool:
        """Add the counts received so far to their targets. Returns whether there were any."""
        changed = [each for each in self._processes.values() if each.pending and targets]
        for process in changed:
            totals = self.counters.setdefault(target_of(process.node, targets), {})
            for key, values in process.pending.items():
                add(totals.setdefault(key, {}), values, less=process.merged.get(key))
            process.merged |= process.pending
            process.pending = {}
        return bool(changed)

    def gauges(self, targets: list[str]) -> dict[str, Counts]:
        """Each target's gauges. A model's own gauge is the last value set, or else the sum."""
        if not targets:
            return {}
        found: dict[str, Counts] = {}
        for process in self._processes.values():
            for key, values in process.gauges.items():
                is_custom = isinstance(key, CustomMetric)
                target = targets[0] if is_custom else target_of(process.node, targets)
                total = found.setdefault(target, {}).setdefault(key, {})
                if values.get(LAST, 0) > total.get(LAST, 0):
                    total.clear()
                if values.get(LAST, 0) >= total.get(LAST, 0):
                    add(total, values)
        return found


def target_of(node: str, targets: list[str]) -> str:
    """The target that a node's counts go under: itself, or the first if it has no ingress."""
    return node if node in targets else targets[0]
