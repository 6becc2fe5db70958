"""Manta's autoscaling policy. Serve sees none of the traffic, so replicas measure their load."""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

from serve_app.config.serve_options import Autoscaling

LOAD = "manta_load"
"""In replicas: 1 is what one replica should carry. Any activity at all makes it more than 0."""


def policy(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """The replicas wanted. Serve rounds this up, and applies the bounds, factors and delays."""
    loads = (context.aggregated_metrics or {}).get(LOAD)
    return (sum(loads.values()) if loads else context.target_num_replicas), {}


def for_serve(config: Autoscaling) -> dict[str, Any]:
    return config.model_dump(exclude_none=True, exclude={"target_cpu"}) | {
        "initial_replicas": config.first_replicas,
        "metrics_interval_s": config.metrics_interval_s or min(1, config.look_back_period_s / 2),
        "policy": {"policy_function": policy},
    }


class LoadMeter:
    """The load since it was last read, from a total of busy seconds."""

    def __init__(self, busy_s: float, target: float) -> None:
        self._target = target
        self._busy_s, self._time = busy_s, time.monotonic()

    def read(self, busy_s: float) -> dict[str, float]:
        now = time.monotonic()
        load = (busy_s - self._busy_s) / max(now - self._time, 1e-3) / self._target
        self._busy_s, self._time = busy_s, now
        return {LOAD: max(0, load)}
