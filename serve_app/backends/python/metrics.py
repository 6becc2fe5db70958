"""A model's own metrics. In a server they are exported, summed over its replicas."""

import enum
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from serve_app.backends.python import arguments
from serve_app.backends.python.exceptions import TritonModelException
from serve_app.backends.python.hosting import current_model
from serve_app.telemetry.counts import LAST, CustomMetric
from serve_app.telemetry.recorder import Recorder

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_MAX_SERIES = 10_000


class MetricKind(enum.Enum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    def __init__(self, recorder: Recorder, series: CustomMetric, bounds: Sequence[float]) -> None:
        self._kind = series.kind
        self._bounds = (*bounds, math.inf)
        self._lock = recorder.custom_lock
        with self._lock:
            if series not in recorder.custom and len(recorder.custom) >= _MAX_SERIES:
                raise TritonModelException(f"a model's metrics have at most {_MAX_SERIES} series")
            self._values = recorder.custom.setdefault(series, {"value": 0})
            if self._kind == "histogram":
                for bound in self._bounds:
                    self._values.setdefault(("bucket", bound), 0)

    def _only_for(self, action: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.upper()} metric cannot {action}")

    def increment(self, value: float) -> None:
        value = arguments.number("value", value)
        self._only_for("be incremented", "counter", "gauge")
        if not 0 <= value < math.inf:  # A counter could never recover from such a value.
            self._only_for("go down" if value < 0 else f"grow by {value}", "gauge")
        with self._lock:
            self._values["value"] += float(value)

    def set(self, value: float) -> None:
        value = arguments.number("value", value)
        self._only_for("be set", "gauge")
        with self._lock:
            self._values.update({"value": float(value), LAST: time.time()})

    def observe(self, value: float) -> None:
        value = arguments.number("value", value)
        self._only_for("observe", "histogram")
        if not math.isfinite(value):
            raise TritonModelException(f"a HISTOGRAM metric cannot observe {value}")
        bound = next(bound for bound in self._bounds if value <= bound)
        with self._lock:
            self._values["value"] += float(value)
            self._values["bucket", bound] += 1

    def value(self) -> float:
        """The metric's value in this replica alone."""
        self._only_for("give one value", "counter", "gauge")
        return float(self._values["value"])


def _label(value: object) -> str:
    return arguments.text("a label", value) if isinstance(value, bytes) else str(value)


class MetricFamily:
    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        name, description = arguments.text("name", name), arguments.text("description", description)
        if not isinstance(kind, MetricKind):
            raise arguments.wrong("kind", "MetricFamily.COUNTER, GAUGE or HISTOGRAM", kind)
        if not _NAME.fullmatch(name):
            raise TritonModelException(f"{name!r} cannot be the name of a Prometheus metric")
        own_kind: Any = kind.name.lower()
        self._series = CustomMetric(name, own_kind, description, ())
        try:
            self._recorder = current_model("MetricFamily").calls.recorder
        except TritonModelException:  # In a model's unit test.
            self._recorder = Recorder()

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        if not isinstance(labels, Mapping | None):
            raise TritonModelException(f"labels must be a dict, not a {type(labels).__name__}")
        pairs = tuple(sorted((_label(key), _label(value)) for key, value in (labels or {}).items()))
        is_histogram = self._series.kind == "histogram"
        for key, _ in pairs:
            if not _LABEL.fullmatch(key) or (is_histogram and key == "le"):
                raise TritonModelException(f"{key!r} cannot be the name of a label")
        if is_histogram != (buckets is not None):
            raise TritonModelException("a HISTOGRAM metric needs buckets, and no other takes them")
        given = () if buckets is None else arguments.items("buckets", buckets)
        bounds = sorted(filter(math.isfinite, {arguments.number("a bucket", x) for x in given}))
        return Metric(self._recorder, self._series._replace(labels=pairs), bounds)
