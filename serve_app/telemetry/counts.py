"""The form in which figures pass from the processes that count them to those that show them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from serve_app.repository.model_id import ModelId

LATENCY_BOUNDS_S = tuple(
    float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 1.5, 2.5, 4, 6)
)
"""The upper bounds of the buckets of Manta's own histograms: from 0.1 ms to a minute."""
FAILURE_REASONS = ("BACKEND", "CANCELED", "OTHER", "REJECTED")
STAGES = ("compute_input", "compute_infer", "compute_output")


class Key(NamedTuple):
    id: ModelId
    version: int
    gpu: str = ""
    """The UUID of the GPU that did the work."""


class Custom(NamedTuple):
    """One series of a model's own metric."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    labels: tuple[tuple[str, str], ...]


Field: TypeAlias = str | tuple[str, float | str]
"""A name, or a name and a bucket, batch size or reason. Times are in seconds."""
Figures: TypeAlias = dict[Field, float]
Counts: TypeAlias = dict[Key | Custom, Figures]

LAST = "last"
"""The one field that is not summed: the time of the latest request, or of a gauge's last `set`."""


class Report(NamedTuple):
    """What has changed in one process. The figures are its totals, so one can be sent twice."""

    counters: Counts
    gauges: Counts


def add(total: Figures, more: Figures, less: Figures | None = None) -> None:
    for field, value in more.items():
        if field == LAST:
            total[field] = max(total.get(field, 0), value)
        else:
            total[field] = total.get(field, 0) + value - (less.get(field, 0) if less else 0)


def by_model(many: Iterable[Counts]) -> dict[tuple[ModelId, int], Figures]:
    """Summed over nodes and GPUs."""
    totals: dict[tuple[ModelId, int], Figures] = {}
    for counts in many:
        for key, figures in counts.items():
            if isinstance(key, Key):
                add(totals.setdefault((key.id, key.version), {}), figures)
    return totals


def by_label(figures: Figures, name: str) -> dict[float | str, float]:
    return {f[1]: value for f, value in figures.items() if isinstance(f, tuple) and f[0] == name}
