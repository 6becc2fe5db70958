"""The logger that Manta and the models it runs write to."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from serve_app.errors import Code, RequestError
from serve_app.settings import Settings

logger = logging.getLogger("manta")


def configure(settings: Settings, changes: Mapping[str, Any] | None = None) -> None:
    """Send this process's log to standard error. `changes` are from the logging extension."""
    if changes:
        renamed = {name.removesuffix("_level"): value for name, value in changes.items()}
        settings = settings.model_copy(update=renamed)
    enabled = {
        logging.DEBUG: settings.log_verbose > 0,
        logging.INFO: settings.log_info,
        logging.WARNING: settings.log_warning,
        logging.ERROR: settings.log_error,
    }
    handler = logging.StreamHandler()
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    if settings.log_format == "ISO8601":
        formatter.datefmt, formatter.converter = "%Y-%m-%dT%H:%M:%SZ", time.gmtime
    handler.setFormatter(formatter)
    handler.addFilter(lambda record: enabled.get(record.levelno, True))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if settings.log_verbose else logging.INFO)


def for_client(error: BaseException) -> RequestError:
    """What to tell a client. Anything but a RequestError is a bug, and goes to the log instead."""
    if isinstance(error, RequestError):
        return RequestError(str(error), error.code)  # Its traceback would hold the tensors.
    logger.error("a request met a bug", exc_info=error)
    return RequestError("internal error; see the server's log", Code.INTERNAL)


def printable(text: str) -> str:
    """Users' text with its control characters escaped, so that it stays on its line of a log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
