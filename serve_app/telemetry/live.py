"""The log and trace settings, which clients can change while the server runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from serve_app.errors import Code, RequestError, quote
from serve_app.settings import Settings
from serve_app.telemetry.configs import trace_value

_SWITCHES = ("log_info", "log_warning", "log_error")
_FILES = ("log_file", "trace_file")


class Change(NamedTuple):
    log: Mapping[str, Any] = {}
    trace: Mapping[str, Any] = {}
    """None for a value puts back the start-up's or, for a model, the server's."""
    model: str = ""


@dataclass(frozen=True)
class Live:
    settings: Settings
    """The start-up's."""
    log: dict[str, Any] = field(default_factory=dict)
    trace: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By model, and under "" for all."""
    counts_set: dict[str, int] = field(default_factory=dict)
    """How often each trace_count was set. Each time, it starts anew."""

    def changed(self, change: Change) -> Self:
        own = self.trace.get(change.model, {}) | dict(change.trace)
        trace = self.trace | {change.model: {k: v for k, v in own.items() if v is not None}}
        counts_set = dict(self.counts_set)
        if "trace_count" in change.trace:
            counts_set[change.model] = counts_set.get(change.model, 0) + 1
        return type(self)(self.settings, self.log | dict(change.log), trace, counts_set)

    def log_settings(self) -> dict[str, Any]:
        given = {name: getattr(self.settings, name) for name in (*_SWITCHES, "log_format")}
        return {"log_file": "", "log_verbose_level": self.settings.log_verbose} | given | self.log

    def trace_settings(self, model: str = "") -> dict[str, Any]:
        return self.settings.traces.sampling | self.trace.get("", {}) | self.trace.get(model, {})


def log_change(given: Mapping[str, Any]) -> Change:
    for name, value in given.items():
        _refuse_file(name)
        if name in _SWITCHES:
            fits, wanted = type(value) is bool, "true or false"
        elif name == "log_verbose_level":
            fits, wanted = type(value) is int and 0 <= value < 2**32, "a whole number from 0"
        elif name == "log_format":
            fits, wanted = value in ("default", "ISO8601"), "default or ISO8601"
        else:
            raise RequestError(f"there is no log setting {quote(name)}")
        if not fits:
            raise RequestError(f"{name} must be {wanted}, not {quote(value)}")
    return Change(log=given)


def trace_change(given: Mapping[str, Any], model: str) -> Change:
    values = {}
    for name, value in given.items():
        _refuse_file(name)
        try:
            values[name] = trace_value(name, value)
        except ValueError as error:
            raise RequestError(str(error)) from None
    return Change(trace=values, model=model)


def _refuse_file(name: str) -> None:
    if name in _FILES:
        raise RequestError(f"{name} cannot be set over the network", Code.UNSUPPORTED)
