"""The log and trace settings, which clients can change while the server runs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from logging.handlers import WatchedFileHandler
from typing import Any, NamedTuple, Self

from serve_app.config.setting_lists import trace_value
from serve_app.config.settings import Settings
from serve_app.core import log
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.log import logger

_SWITCHES = ("log_info", "log_warning", "log_error")
_FILES = ("log_file", "trace_file")


class SettingsChange(NamedTuple):
    log: Mapping[str, Any] = {}
    trace: Mapping[str, Any] = {}
    """A value of None restores the start-up setting or, for a model, the server-wide one."""
    model: str = ""


@dataclass(frozen=True)
class LiveSettings:
    settings: Settings
    """The settings that the server started with."""
    log: dict[str, Any] = field(default_factory=dict)
    trace: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Changed trace settings by model name. Those under "" apply to all models."""
    counts_set: dict[str, int] = field(default_factory=dict)
    """How often each model's trace_count was set. Setting it restarts the count."""

    def changed(self, change: SettingsChange) -> Self:
        merged = self.trace.get(change.model, {}) | dict(change.trace)
        trace = self.trace | {change.model: {k: v for k, v in merged.items() if v is not None}}
        counts_set = dict(self.counts_set)
        if "trace_count" in change.trace:
            counts_set[change.model] = counts_set.get(change.model, 0) + 1
        return type(self)(self.settings, self.log | dict(change.log), trace, counts_set)

    def log_settings(self) -> dict[str, Any]:
        flags = {name: getattr(self.settings, name) for name in (*_SWITCHES, "log_format")}
        flags["log_file"] = str(self.settings.log_file or "")
        return {"log_verbose_level": self.settings.log_verbose} | flags | self.log

    def configure_logging(self) -> None:
        """Send this process's log to standard error or its file, at the levels that are set now."""
        current = self.log_settings()
        enabled = {
            logging.DEBUG: current["log_verbose_level"] > 0,
            logging.INFO: current["log_info"],
            logging.WARNING: current["log_warning"],
            logging.ERROR: current["log_error"],
        }
        handler: logging.Handler = logging.StreamHandler()
        source = problem = ""
        if file := self.settings.log_file:
            try:
                handler, source = WatchedFileHandler(file, errors="backslashreplace"), log.source
            except OSError as error:
                problem = f"the log file {file} cannot be opened on this node: {error.strerror}"
        layout = "%(source)s%(asctime)s %(levelname)s %(message)s"
        formatter = logging.Formatter(layout, "%H:%M:%S", defaults={"source": source})
        if current["log_format"] == "ISO8601":
            formatter.datefmt = "%Y-%m-%dT%H:%M:%SZ"
            formatter.converter = time.gmtime
        handler.setFormatter(formatter)
        handler.addFilter(lambda record: enabled.get(record.levelno, True))
        replaced, logger.handlers = logger.handlers, [handler]
        for old in replaced:
            if isinstance(old, WatchedFileHandler):
                old.close()
        logger.propagate = False
        logger.setLevel(logging.DEBUG if enabled[logging.DEBUG] else logging.INFO)
        if problem:
            logger.warning("%s", problem)

    def trace_settings(self, model: str = "") -> dict[str, Any]:
        return self.settings.traces.sampling | self.trace.get("", {}) | self.trace.get(model, {})


def log_change(requested: Mapping[str, Any]) -> SettingsChange:
    for name, value in requested.items():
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
    return SettingsChange(log=requested)


def trace_change(requested: Mapping[str, Any], model: str) -> SettingsChange:
    values = {}
    for name, value in requested.items():
        _refuse_file(name)
        try:
            values[name] = trace_value(name, value)
        except ValueError as error:
            raise RequestError(str(error)) from None
    return SettingsChange(trace=values, model=model)


def _refuse_file(name: str) -> None:
    if name in _FILES:
        raise RequestError(f"{name} cannot be set over the network", Code.UNSUPPORTED)
