"""The logger that Manta and the models it runs write to."""

import functools
import logging
import os
import re

from serve_app.core.errors import Code, RequestError

logger = logging.getLogger("manta")
source = ""
"""In a replica, "[MODEL] ". It starts each line that the replica writes to a log file."""


def for_client(error: BaseException) -> RequestError:
    """What to tell a client. Anything but a RequestError is a bug, and goes to the log instead."""
    if isinstance(error, RequestError):
        return RequestError(str(error), error.code)  # Its traceback would hold the tensors.
    logger.error("a request met a bug", exc_info=error)
    return RequestError("internal error; see the server's log", Code.INTERNAL)


def printable(text: str) -> str:
    """Users' text with its control characters escaped, so that it stays on its line of a log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


_NAME = r"""[^\s/'"`,:;()\[\]<>]+"""
_NAME_IN_QUOTES = r"""[^\n/'"]+"""


@functools.cache
def _paths() -> re.Pattern[str]:
    """Matches the paths below this machine's top-level folders, and so no route or URL."""
    top = f"/(?:{'|'.join(map(re.escape, os.listdir('/')))})"
    quoted = rf"""(?<=['"]){top}(?:/+({_NAME_IN_QUOTES})){{1,64}}+(?=/?['"])"""
    return re.compile(rf"{quoted}|(?<![\w.~-])(?<!:/){top}(?:/+({_NAME}))+")


def without_paths(text: str) -> str:
    """Shorten each file path in a message to its last part, to hide the server's folders."""
    return _paths().sub(r".../\1\2", text)
