"""One node's share of the server's Prometheus metrics. All nodes' shares add up to the whole."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from serve_app.config.settings import Settings
from serve_app.protocol.summaries import SummaryWindow, quantiles_us
from serve_app.routing.management import TelemetrySnapshot
from serve_app.routing.served_model import ServedModel
from serve_app.telemetry import counts
from serve_app.telemetry.aggregator import target_of
from serve_app.telemetry.counts import CustomMetric, ModelKey, Values, by_label, by_model
from serve_app.telemetry.recorder import FIRST_RESPONSE, first_response_bounds

_Labels = Mapping[str, str]
_DURATIONS = {"request": "success_s", "queue": "queue"} | {stage: stage for stage in counts.STAGES}
_MACHINE = {
    "nv_cpu_utilization": "Share of the node's CPU time in use, from 0 to 1",
    "nv_cpu_memory_total_bytes": "The node's memory",
    "nv_cpu_memory_used_bytes": "The node's memory in use",
    "nv_gpu_utilization": "Share of the time in which the GPU worked, from 0 to 1",
    "nv_gpu_memory_total_bytes": "The GPU's memory",
    "nv_gpu_memory_used_bytes": "The GPU's memory in use",
    "nv_gpu_power_usage": "Watts that the GPU draws",
    "nv_gpu_power_limit": "Watts that the GPU may draw",
    "nv_energy_consumption": "Joules that the GPU has used since its driver loaded",
}
_MANY_MODELS = 1000
"""Past this, a model has series only once it is in memory or has had a request."""
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class _Exposition:
    """Prometheus's text format. `prometheus_client` would add `_total` to Triton's counters."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str, dict[str, float]]] = {}

    def add(
        self, name: str, kind: str, about: str, labels: _Labels, value: float, suffix: str = ""
    ) -> None:
        """Add a sample. Values of one series add up, and a family keeps its first kind."""
        known, _, series = self._families.setdefault(name, (kind, about, {}))
        if known == kind:
            pairs = _pairs(tuple(labels.items()))
            line = f"{name}{suffix}{{{pairs}}}" if pairs else name + suffix
            series[line] = series.get(line, 0) + value

    def add_histogram(
        self,
        name: str,
        about: str,
        labels: _Labels,
        bounds: Iterable[float],
        buckets: Mapping[float | str, float],
        total: float,
    ) -> None:
        """Add a histogram. `buckets` has each bucket's own count, under its upper bound."""
        known, _, series = self._families.setdefault(name, ("histogram", about, {}))
        if known != "histogram":
            return
        start, end = _around_le(name, tuple(labels.items()))
        left, within = (
            sorted(((float(upper), n) for upper, n in buckets.items()), reverse=True),
            0.0,
        )
        for bound, text in _with_texts(tuple(bounds)):
            while left and left[-1][0] <= bound:
                within += left.pop()[1]
            line = start + text + end
            series[line] = series.get(line, 0) + within
        self.add(name, "histogram", about, labels, total, "_sum")
        self.add(name, "histogram", about, labels, sum(buckets.values()), "_count")

    def text(self) -> bytes:
        lines = []
        for name, (kind, about, series) in self._families.items():
            escaped = about.replace("\\", r"\\").replace("\n", r"\n")
            lines += [f"# HELP {name} {escaped}", f"# TYPE {name} {kind}"]
            lines += (f"{line} {_number(value)}" for line, value in series.items())
        return "\n".join([*lines, ""]).encode(errors="replace")


@functools.lru_cache(maxsize=64)
def _pairs(labels: tuple[tuple[str, str], ...]) -> str:
    return ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in sorted(labels))


def _around_le(name: str, labels: tuple[tuple[str, str], ...]) -> tuple[str, str]:
    """The text of a bucket's series before its bound, and after it."""
    before = _pairs(tuple(pair for pair in labels if pair[0] < "le"))
    after = _pairs(tuple(pair for pair in labels if pair[0] > "le"))
    return (
        f'{name}_bucket{{{before}{"," if before else ""}le="',
        f'"{"," if after else ""}{after}}}',
    )


@functools.lru_cache(maxsize=64)
def _with_texts(bounds: tuple[float, ...]) -> list[tuple[float, str]]:
    return [(bound, _number(bound)) for bound in (*bounds, math.inf)]


@functools.lru_cache(maxsize=1024)
def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return str(int(value)) if value == int(value) and abs(value) < 2**63 else repr(value)


def render(
    settings: Settings,
    models: list[ServedModel],
    snapshot: TelemetrySnapshot,
    window: SummaryWindow,
) -> bytes:
    """Any thread may call this."""
    out = _Exposition()
    own_node = snapshot.here
    targets = snapshot.targets or [own_node]
    counters, gauges = snapshot.counters.get(own_node, {}), snapshot.gauges.get(own_node, {})
    pending = by_model([gauges])
    earlier = window.start(counters) if settings.metrics.summary_latencies else {}
    # A series that is there from the start, at 0, lets rate() see its first requests.
    series: dict[tuple[object, int], dict[str, Values]] = {}
    for key in (*(replica.key for replica in snapshot.replicas), *counters):
        if isinstance(key, ModelKey):
            series.setdefault((key.id, key.version), {})[key.gpu] = counters.get(key, {})
    here = [each for each in snapshot.replicas if target_of(each.node, targets) == own_node]
    replicas = Counter((each.key.id, each.key.version) for each in here)
    for model in models:
        model_key = (model.id, int(model.version))
        labels = _labels(model)
        if len(models) > _MANY_MODELS and model_key not in series and model_key not in pending:
            continue
        for gpu, values in series.get(model_key, {"": {}}).items():
            on_gpu = labels | ({"gpu_uuid": gpu} if gpu else {})
            _add_requests(out, settings, on_gpu, values)
            if settings.metrics.summary_latencies:
                before = earlier.get(ModelKey(*model_key, gpu), {})
                _add_summaries(out, settings, on_gpu, values, before)
        refused = counters.get(ModelKey(*model_key), {}).get("refused", 0)
        about = "Requests that did not fit the model, and so count nowhere else"
        out.add("manta_request_refused_total", "counter", about, labels, refused)
        about = "Seconds that the model took to load"
        out.add("nv_model_load_duration_secs", "gauge", about, labels, model.load_s)
        _add_optional(out, settings, model, counters.get(ModelKey(*model_key), {}))
        waiting = pending.get(model_key, {}).get("pending", 0)
        about = "Requests that wait to be executed"
        out.add("nv_inference_pending_request_count", "gauge", about, labels, waiting)
        if model.config.platform != "ensemble":
            about = "Replicas that take requests"
            out.add("manta_model_replicas", "gauge", about, labels, replicas[model_key])
    if own_node == targets[0]:
        about = "1 for a model whose last load failed, even if an earlier one still serves"
        for name in sorted({row.name for row in snapshot.rows if row.has_failed}):
            out.add("manta_model_load_failed", "gauge", about, {"model": name}, 1)
    about = "Processes that accept requests"
    out.add("manta_ingress_replicas", "gauge", about, {}, snapshot.ingresses.count(own_node))
    for machine in snapshot.machines:
        if target_of(machine.node, targets) == own_node:
            node = {} if machine.node == own_node else {"node": machine.node}
            gpus = [(node | {"gpu_uuid": gpu}, found) for gpu, found in machine.gpus.items()]
            for labels, readings in [(node, machine.cpu), *gpus]:
                for name, value in readings.items():
                    kind = "counter" if name == "nv_energy_consumption" else "gauge"
                    out.add(name, kind, _MACHINE[name], labels, value)
    for key, values in (counters | gauges).items():
        if isinstance(key, CustomMetric):
            _add_custom(out, key, values)
    return out.text()


def _labels(model: ServedModel) -> dict[str, str]:
    tags = model.config.metric_tags.items()
    labels = {"_" + re.sub(r"[^a-zA-Z0-9_]", "_", key): value for key, value in tags}
    namespace = {"namespace": model.id.namespace} if model.id.namespace else {}
    return labels | namespace | {"model": model.name, "version": model.version}


def _add_requests(
    out: _Exposition, settings: Settings, labels: dict[str, str], values: Values
) -> None:
    def counter(name: str, about: str, value: float, **more: str) -> None:
        out.add(f"nv_inference_{name}", "counter", about, labels | more, value)

    counter("request_success", "Requests that succeeded", values.get("success", 0))
    for reason in counts.FAILURE_REASONS:
        count = values.get(("failed", reason), 0)
        counter("request_failure", "Requests that failed", count, reason=reason)
    counter("count", "Rows computed; a request of batch size n has n", values.get("rows", 0))
    counter("exec_count", "Batches executed", sum(by_label(values, "batches").values()))
    if settings.metrics.counter_latencies:
        for name, field in _DURATIONS.items():
            about = f"Microseconds of successful requests, in all: {name}"
            counter(f"{name}_duration_us", about, round(1e6 * values.get(field, 0)))
    for what, field, total in (("request", "latency", "success_s"), ("queue", "wait", "queue")):
        name = f"manta_{what}_duration_seconds"
        about = f"Seconds of each successful request: {what}"
        buckets, seconds = by_label(values, field), values.get(total, 0)
        out.add_histogram(name, about, labels, counts.LATENCY_BOUNDS_S, buckets, seconds)


def _add_summaries(
    out: _Exposition, settings: Settings, labels: dict[str, str], values: Values, before: Values
) -> None:
    shares = settings.metrics.summary_quantiles
    for what, field in _DURATIONS.items():
        family = (f"nv_inference_{what}_summary_us", "summary", f"Microseconds of requests: {what}")
        out.add(*family, labels, sum(by_label(values, f"summary_{what}").values()), "_count")
        out.add(*family, labels, round(1e6 * values.get(field, 0)), "_sum")
        for share, value in zip(shares, quantiles_us(what, values, before, shares), strict=True):
            out.add(*family, labels | {"quantile": _number(share)}, value)


def _add_optional(out: _Exposition, settings: Settings, model: ServedModel, values: Values) -> None:
    labels = _labels(model)
    if model.config.response_cache.enable and settings.cache.size:
        for kind, plural in (("hit", "hits"), ("miss", "misses")):
            count, seconds = values.get(f"cache_{kind}", 0), values.get(f"cache_{kind}_s", 0)
            out.add(f"nv_cache_num_{plural}_per_model", "counter", f"Cache {plural}", labels, count)
            name, about = f"nv_cache_{kind}_duration_per_model", f"Microseconds of cache {plural}"
            out.add(name, "counter", about, labels, round(1e6 * seconds))
    if model.options and int(model.version) in (model.options.shadow or ()):
        for outcome in ("answered", "failed", "dropped"):
            about, count = "Copies of requests for a shadow", values.get(("shadow", outcome), 0)
            out.add(
                "manta_shadow_requests_total",
                "counter",
                about,
                labels | {"outcome": outcome},
                count,
            )
        about, count = "Answers unlike the real one", values.get(("shadow", "differed"), 0)
        out.add("manta_shadow_differences_total", "counter", about, labels, count)
        about, seconds = "Seconds of the answered copies, in all", values.get("shadow_s", 0)
        out.add("manta_shadow_duration_seconds_total", "counter", about, labels, seconds)
    if model.decoupled and settings.metrics.histogram_latencies:
        about = "Milliseconds from a request to its first response"
        bounds, buckets = first_response_bounds(model.config), by_label(values, "first")
        out.add_histogram(FIRST_RESPONSE, about, labels, bounds, buckets, values.get("first_ms", 0))


def _add_custom(out: _Exposition, series: CustomMetric, values: Values) -> None:
    name, kind, about, labels = series
    if kind == "histogram":
        buckets = by_label(values, "bucket")
        bounds = sorted(float(bound) for bound in buckets)[:-1]
        out.add_histogram(name, about, dict(labels), bounds, buckets, values.get("value", 0))
    else:
        out.add(name, kind, about, dict(labels), values.get("value", 0))
