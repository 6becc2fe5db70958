"""The statistics extension's values, in the form that both protocols give them."""

from collections.abc import Callable
from typing import Any

from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.telemetry.counts import LAST, STAGES, Values, by_label, by_model


async def model_statistics(
    plane: DataPlane, name: str, version: str, sees: Callable[[str], bool] = bool
) -> list[dict[str, Any]]:
    """The statistics of one version, of all of a model's, or with no name of every model."""
    models = [model for model in plane.models if sees(model.name)]
    if name:
        models = [plane.find(name, version)] if version else list(plane.versions(name).values())
    totals = by_model((await plane.monitoring.snapshot(for_scrape=False)).counters.values())
    return [_statistics(each, totals.get((each.id, int(each.version)), {})) for each in models]


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": round(1e9 * seconds)}


def _statistics(model: ServedModel, values: Values) -> dict[str, Any]:
    def of(field: Any) -> float:
        return values.get(field, 0)

    batches = by_label(values, "batches")
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(1000 * of(LAST)),
        "inference_count": int(of("rows")),
        "execution_count": int(sum(batches.values())),
        "inference_stats": {
            "success": _duration(of("success"), of("success_s")),
            "fail": _duration(sum(by_label(values, "failed").values()), of("failed_s")),
            "queue": _duration(of("success"), of("queue")),
            **{stage: _duration(of("success") - of("cache_hit"), of(stage)) for stage in STAGES},
            **{kind: _duration(of(kind), of(f"{kind}_s")) for kind in ("cache_hit", "cache_miss")},
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size} | {stage: _duration(count, of((stage, size))) for stage in STAGES}
            for size, count in sorted(batches.items())
        ],
        "memory_usage": [],
    }
