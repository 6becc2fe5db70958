"""The settings that Triton spells as lists of `[GROUP,]NAME=VALUE`: traces, metrics and the cache.

Each reader raises ValueError for what is wrong, and lists what it ignores.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from serve_app.core.errors import quote

_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_OLDER_LEVELS = {"FALSE": "OFF"} | dict.fromkeys(("TRUE", "ON", "MIN", "MAX"), "TIMESTAMPS")
_SAMPLING = {"trace_level": ["OFF"], "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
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


def with_absolute_file(text: str) -> str:
    """The process that writes the traces may have another working directory."""
    ((name, value),) = _pairs([text])
    if name == "triton,file" and value:
        return f"{name}={os.path.abspath(os.path.expanduser(value))}"
    return text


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
    file: str = ""
    """Where traces go in Triton's own format. If empty, they go through OpenTelemetry."""
    url: str | None = None
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, int] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, texts: list[str]) -> "TraceConfig":
        traces = cls()
        levels, mode = [], ""
        for name, value in _pairs(texts):
            group, _, key = name.rpartition(",")
            if name == "level":
                levels.append(_OLDER_LEVELS.get(value.upper(), value.upper()))
            elif name == "mode":
                if (mode := value.lower()) not in ("triton", "opentelemetry"):
                    raise ValueError(f"mode must be triton or opentelemetry, not {quote(value)}")
            elif name == "triton,file":
                traces.file = value
            elif name == "triton,log-frequency":
                traces.sampling["log_frequency"] = trace_value("log_frequency", value)
            elif name in ("rate", "count"):
                traces.sampling[f"trace_{name}"] = trace_value(f"trace_{name}", value)
            elif name == "opentelemetry,url":
                traces.url = value if "://" in value else f"http://{value}"
            elif name == "opentelemetry,resource":
                attribute, _, text = value.partition("=")
                traces.resource[attribute] = text
            elif group == "opentelemetry" and key in _BATCHING:
                traces.batching[_BATCHING[key]] = _number(name, value, 1)
            else:
                traces.ignored.append(name)
        if mode == "opentelemetry" and traces.file:
            traces.file = ""
            traces.ignored.append("triton,file (the mode is opentelemetry)")
        elif mode == "triton" and not traces.file:
            traces.ignored.append("mode=triton (there is no triton,file)")
        elif traces.file and (traces.url or traces.resource or traces.batching):
            traces.ignored.append("opentelemetry (there is a triton,file)")
        checked = [trace_value("trace_level", level)[0] for level in levels or ["OFF"]]
        # As in Triton, OFF wins over any other level.
        traces.sampling["trace_level"] = trace_value(
            "trace_level", "OFF" if "OFF" in checked else checked
        )
        if "TENSORS" in traces.sampling["trace_level"]:
            traces.ignored.append("level=TENSORS")
        return traces


def _quantiles(text: str) -> tuple[float, ...]:
    """From Triton's QUANTILE:ERROR,... The errors are not needed."""
    with contextlib.suppress(ValueError):
        shares = {float(pair.partition(":")[0]) for pair in text.split(",")}
        if all(0 <= share <= 1 for share in shares):
            return tuple(sorted(shares))
    raise ValueError(f"summary_quantiles must be like 0.5:0.05,0.99:0.001, not {quote(text)}")


@dataclass
class MetricsConfig:
    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, texts: list[str]) -> "MetricsConfig":
        metrics = cls()
        for name, value in _pairs(texts):
            if name == "summary_quantiles":
                metrics.summary_quantiles = _quantiles(value)
            elif name not in ("counter_latencies", "histogram_latencies", "summary_latencies"):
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
