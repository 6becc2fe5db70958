"""The metrics of one pool in one process. The manager sums them over its replicas."""

from typing import Literal

from serve_app.control.pools.residency import Residency
from serve_app.telemetry.counts import CustomMetric, Values
from serve_app.telemetry.recorder import Recorder


class PoolMetrics:
    def __init__(self, pool: str, recorder: Recorder | None) -> None:
        """With no `recorder` they are not shown."""

        def series(name: str, kind: Literal["counter", "gauge"], about: str) -> Values:
            if recorder is None:
                return {"value": 0}
            metric = CustomMetric(f"manta_pool_{name}", kind, about, (("pool", pool),))
            with recorder.custom_lock:
                return recorder.custom.setdefault(metric, {"value": 0})

        self._models = series("resident_models", "gauge", "Model versions that are in memory")
        self._bytes = series("resident_bytes", "gauge", "The memory that they take")
        self._budget = series("max_resident_bytes", "gauge", "The memory that they may take")
        self._loads = series("cold_loads_total", "counter", "Loads that a request waited for")
        self._load_s = series("cold_load_seconds_total", "counter", "The time that those took")
        self._evictions = series("evictions_total", "counter", "Models unloaded to make room")

    def show(self, residency: Residency) -> None:
        self._models["value"] = len(residency.models)
        self._bytes["value"] = residency.used
        self._budget["value"] = residency.budget

    def count_cold_load(self, seconds: float) -> None:
        self._loads["value"] += 1
        self._load_s["value"] += seconds

    def count_eviction(self) -> None:
        self._evictions["value"] += 1
