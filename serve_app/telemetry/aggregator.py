"""The whole server's figures, out of each process's reports. It can be pickled for a successor.

Prometheus scrapes every node that has an ingress, and queries add those up. So each count is
entered under exactly one such node, its *target*, and stays there: no target's series ever falls.
"""

import time
from dataclasses import dataclass, field

from serve_app.telemetry.counts import LAST, Counts, CustomMetric, MetricsReport, add

_FORGET_AFTER_S = 3600
"""A process that was cut off may return, and must not be counted twice."""


@dataclass
class _Process:
    node: str
    unentered: Counts = field(default_factory=dict)
    entered: Counts = field(default_factory=dict)
    gauges: Counts = field(default_factory=dict)
    left: float | None = None


@dataclass
class MetricsAggregator:
    counters: dict[str, Counts] = field(default_factory=dict)
    """By target."""
    _processes: dict[str, _Process] = field(default_factory=dict)

    def receive(self, process: str, node: str, report: MetricsReport) -> None:
        known = self._processes.setdefault(process, _Process(node))
        known.unentered |= report.counters
        known.gauges, known.left = report.gauges, None

    def note_absent(self, present: set[str]) -> None:
        now = time.time()
        for id, process in list(self._processes.items()):
            if id not in present:
                process.gauges, process.left = {}, process.left or now
                if now - process.left > _FORGET_AFTER_S and not process.unentered:
                    del self._processes[id]

    def enter(self, targets: list[str]) -> bool:
        """Gives whether anything changed."""
        changed = [each for each in self._processes.values() if each.unentered and targets]
        for process in changed:
            totals = self.counters.setdefault(target_of(process.node, targets), {})
            for key, values in process.unentered.items():
                add(totals.setdefault(key, {}), values, less=process.entered.get(key))
            process.entered |= process.unentered
            process.unentered = {}
        return bool(changed)

    def gauges(self, targets: list[str]) -> dict[str, Counts]:
        """By target. A model's own gauge is one value: the last that was set, or else the sum."""
        found: dict[str, Counts] = {}
        for process in self._processes.values() if targets else ():
            for key, values in process.gauges.items():
                target = (
                    targets[0]
                    if isinstance(key, CustomMetric)
                    else target_of(process.node, targets)
                )
                total = found.setdefault(target, {}).setdefault(key, {})
                if values.get(LAST, 0) > total.get(LAST, 0):
                    total.clear()
                if values.get(LAST, 0) >= total.get(LAST, 0):
                    add(total, values)
        return found


def target_of(node: str, targets: list[str]) -> str:
    """The first target stands in for the nodes that have no ingress."""
    return node if node in targets else targets[0]
