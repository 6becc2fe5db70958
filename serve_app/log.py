"""The logger that Manta and the models it runs write to."""

import logging

from serve_app.errors import Code, RequestError
from serve_app.settings import Settings

logger = logging.getLogger("manta")


def configure(settings: Settings) -> None:
    """Send this process's log to standard error, with each level on or off as the settings say."""
    enabled = {
        logging.DEBUG: settings.log_verbose > 0,
        logging.INFO: settings.log_info,
        logging.WARNING: settings.log_warning,
        logging.ERROR: settings.log_error,
    }
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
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
