"""The settings that Triton spells as lists of `[GROUP,]NAME=VALUE`: traces, metrics and the cache.

Each reader raises ValueError for what is wrong, and lists what it ignores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from serve_app.core.errors import quote

_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_SAMPLING = {"trace_level": ["OFF"], "trace_rate": 1000, "trace_count": -1}
_MINIMUMS = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
_BATCHING = {
    "bsp_max_queue_size": "max_queue_size",
    "bsp_schedule_delay": "schedule_delay_millis",
    "bsp_max_export_batch_size": "max_export_batch_size",
}
SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def as_texts(value: Any) -> Any:
    """Turn YAML's forms of a setting (a string, a list, or {local: {size: 1}}) into a list."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    texts: list[str] = []
    for name, entry in value.items():
        if isinstance(entry, dict):
            texts += [f"{name},{text}" for text in as_texts(entry)]
        else:
            items = entry if isinstance(entry, list) else [entry]
            texts += [f"{name}={item}" for item in items]
    return texts


def _pairs(texts: list[str]) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ValueError(f"expected NAME=VALUE, not {quote(text)}")
        yield name.replace(" ", "").lower(), value.strip()


def _number(name: str, value: Any, least: int) -> int:
    text = str(value)
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 19):
        raise ValueError(f"{name} must be a whole number, not {quote(value)}")
    if int(text) < least:
        raise ValueError(f"{name} must be at least {least}, not {text}")
    return int(text)


def trace_value(name: str, value: Any) -> Any:
    """Check and normalize the value of a trace setting. None is passed through."""
    if name not in ("trace_level", *_MINIMUMS):
        raise ValueError(f"{quote(name)} is no trace setting that can be changed")
    if value is None:
        return None
    if name in _MINIMUMS:
        return _number(name, value, _MINIMUMS[name])
    levels = [str(level).upper() for level in (value if isinstance(value, list) else [value])]
    if not levels or set(levels) - set(_LEVELS) or ("OFF" in levels and len(set(levels)) > 1):
        raise ValueError(f"trace_level must be OFF or TIMESTAMPS, not {quote(value)}")
    return sorted(set(levels), key=_LEVELS.index)


@dataclass
class TraceConfig:
    sampling: dict[str, Any] = field(default_factory=_SAMPLING.copy)
    url: str | None = None
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, int] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, texts: list[str]) -> "TraceConfig":
        traces = cls()
        levels = []
        for name, value in _pairs(texts):
            group, _, key = name.rpartition(",")
            if name == "level":
                levels.append("OFF" if value == "False" else value)  # As YAML reads OFF.
            elif name in ("rate", "count"):
                traces.sampling[f"trace_{name}"] = trace_value(f"trace_{name}", value)
            elif name == "opentelemetry,url":
                traces.url = value if "://" in value else f"http://{value}"
            elif name == "opentelemetry,resource":
                attribute, _, text = value.partition("=")
                traces.resource[attribute] = text
            elif group == "opentelemetry" and key in _BATCHING:
                traces.batching[_BATCHING[key]] = _number(name, value, 1)
            elif (name, value.lower()) != ("mode", "opentelemetry"):
                traces.ignored.append(f"mode={value}" if name == "mode" else name)
        traces.sampling["trace_level"] = trace_value("trace_level", levels or ["OFF"])
        if "TENSORS" in traces.sampling["trace_level"]:
            traces.ignored.append("level=TENSORS")
        return traces


@dataclass
class MetricsConfig:
    counter_latencies: bool = True
    histogram_latencies: bool = False
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, texts: list[str]) -> "MetricsConfig":
        metrics = cls()
        for name, value in _pairs(texts):
            if name not in ("counter_latencies", "histogram_latencies"):
                metrics.ignored.append(name)
            elif value.lower() not in SWITCHES:
                raise ValueError(f"{name} must be true or false, not {quote(value)}")
            else:
                setattr(metrics, name, SWITCHES[value.lower()])
        return metrics


@dataclass
class CacheConfig:
    size: int = 0
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, texts: list[str]) -> "CacheConfig":
        cache = cls()
        for name, value in _pairs(texts):
            if name == "local,size":
                cache.size = _number(name, value, 0)
            else:
                cache.ignored.append(name)
        return cache


READERS: dict[str, Callable[[list[str]], TraceConfig | MetricsConfig | CacheConfig]] = {
    "trace_config": TraceConfig.read,
    "metrics_config": MetricsConfig.read,
    "cache_config": CacheConfig.read,
}
