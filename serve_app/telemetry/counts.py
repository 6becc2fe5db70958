"""The form in which metrics pass from the processes that count them to those that show them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from serve_app.core.model_id import ModelId

LATENCY_BOUNDS_S = tuple(
    float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 1.5, 2.5, 4, 6)
)
"""The upper bounds of the buckets of Manta's own histograms: from 0.1 ms to a minute."""
FAILURE_REASONS = ("BACKEND", "CANCELED", "OTHER", "REJECTED")
STAGES = ("compute_input", "compute_infer", "compute_output")
SUMMARIES = ("request", "queue", *STAGES)
SUMMARY_RATIO = 1.04
"""A summary counts each time under the nearest power of this, in microseconds."""


class ModelKey(NamedTuple):
    id: ModelId
    version: int
    gpu: str = ""
    """The UUID of the GPU that did the work."""


class LastError(NamedTuple):
    """A gauge whose values are `LAST`, and a field `("cause", text)`."""

    id: ModelId
    version: int


class CustomMetric(NamedTuple):
    """One series of a model's own metric."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    labels: tuple[tuple[str, str], ...]


Field: TypeAlias = str | tuple[str, float | str]
"""A name, or a name and a bucket, batch size or reason. Times are in seconds."""
Values: TypeAlias = dict[Field, float]
Counts: TypeAlias = dict[ModelKey | LastError | CustomMetric, Values]

LAST = "last"
"""The one field that is not summed: the time of the latest request, or of a gauge's last `set`."""


class MetricsReport(NamedTuple):
    """What has changed in one process. The values are totals, so a report can be sent twice."""

    counters: Counts
    gauges: Counts


def add(total: Values, more: Values, less: Values | None = None) -> None:
    for field, value in more.items():
        if field == LAST:
            total[field] = max(total.get(field, 0), value)
        else:
            total[field] = total.get(field, 0) + value - (less.get(field, 0) if less else 0)


def by_model(many: Iterable[Counts]) -> dict[tuple[ModelId, int], Values]:
    """The values of each model version, summed over nodes and GPUs."""
    totals: dict[tuple[ModelId, int], Values] = {}
    for counts in many:
        for key, values in counts.items():
            if isinstance(key, ModelKey):
                add(totals.setdefault((key.id, key.version), {}), values)
    return totals


def by_label(values: Values, name: str) -> dict[float | str, float]:
    """The values of the fields `(name, label)`, by label."""
    return {f[1]: value for f, value in values.items() if isinstance(f, tuple) and f[0] == name}
