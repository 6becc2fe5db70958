"""The two failures that Manta expects: of a request, and of a load. Any other is a bug."""

import enum


class Code(enum.IntEnum):
    """Triton's error codes, with its numbering."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    FORBIDDEN = 90
    """Manta's own: the client's API key does not allow this."""
    RATE_LIMITED = 91
    """Manta's own: the client's API key has made too many requests."""
    UNAUTHENTICATED = 92
    """Manta's own: the client has sent no API key, or an unknown one."""
    NOT_OPEN_HERE = 100
    """Manta's own, and seen by no client: the answer to ONLY_IF_OPEN. Any text tells of a death."""
    NOT_STARTED = 101
    """Manta's own, and seen by no client: the caller is to send the request again."""


class RequestError(Exception):
    """Why a request failed. The message goes to the client."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARG) -> None:
        # A lone surrogate, as from a model's own message, could not be encoded on the way out.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.code = code


class LoadError(Exception):
    """Why a model or the server cannot start. The message goes to the operator."""


class TransientLoadError(LoadError):
    """A load met an outage, such as an object store's, so the same load may succeed later."""


TRANSIENT = "this may be temporary"
"""Said of an outage. A cause is passed on as text, in other messages and between processes."""


def is_transient(cause: str) -> bool:
    return TRANSIENT in cause


def quote(value: object) -> str:
    """A value that a user sent, short and on one line, to be put in a message."""
    try:
        text = repr(value[:200] if isinstance(value, str | bytes | list | tuple) else value)
    except (ValueError, RecursionError):  # Too many digits, or too many levels.
        return "a value too large to show"
    return text if len(text) <= 120 else text[:117] + "..."


def describe(error: BaseException) -> str:
    """An exception from users' code or a runtime, in the words of a traceback's last line."""
    return f"{type(error).__name__}: {error}"
