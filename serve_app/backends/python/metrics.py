"""Custom metrics. They keep their values for the model to read; nothing exports them."""

import enum
import threading
from collections.abc import Mapping, Sequence

from serve_app.backends.python.errors import TritonModelException
from serve_app.log import logger


class MetricKind(enum.Enum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    def __init__(self, kind: MetricKind) -> None:
        self._kind = kind
        self._value = 0.0
        self._lock = threading.Lock()

    def _only_for(self, action: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.name} metric cannot {action}")

    def increment(self, value: float) -> None:
        self._only_for("be incremented", MetricKind.COUNTER, MetricKind.GAUGE)
        if value < 0:
            self._only_for("go down", MetricKind.GAUGE)
        with self._lock:
            self._value += value

    def set(self, value: float) -> None:
        self._only_for("be set", MetricKind.GAUGE)
        self._value = float(value)

    def observe(self, value: float) -> None:
        self._only_for("observe", MetricKind.HISTOGRAM)

    def value(self) -> float:
        self._only_for("give one value", MetricKind.COUNTER, MetricKind.GAUGE)
        return self._value


class MetricFamily:
    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._kind = kind
        self._metrics: dict[frozenset[tuple[str, str]], Metric] = {}
        logger.warning("the metric %r is not exported: Manta has no metrics endpoint", name)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        return self._metrics.setdefault(frozenset((labels or {}).items()), Metric(self._kind))
