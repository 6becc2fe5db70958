"""Errors, as Python models see them."""

from serve_app.core.errors import Code


class TritonModelException(Exception):
    """Raised by misuse of this API, and by models to fail a whole batch."""

    def message(self) -> str:
        return str(self)


class TritonError:
    """The error of one response."""

    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARG
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNSUPPORTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: str | bytes, code: Code = Code.INTERNAL) -> None:
        self._message = (
            message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        )
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"
