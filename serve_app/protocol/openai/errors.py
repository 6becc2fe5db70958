"""Errors in OpenAI's shape."""

from serve_app.core.errors import Code, RequestError
from serve_app.protocol import json_text

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class ParameterError(RequestError):
    """A refusal that names the parameter at fault."""

    def __init__(
        self, param: str, message: str, code: Code = Code.INVALID_ARG, name: str | None = None
    ) -> None:
        super().__init__(message, code)
        self.param = param
        self.name = name
        """What OpenAI calls the error's code, such as model_not_found."""


def error_body(status: int, message: str, error: Exception | None = None) -> bytes:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    param, code = None, _CODES.get(status)
    if isinstance(error, ParameterError):
        param, code = error.param, error.name
    elif "maximum context length" in message:
        code = "context_length_exceeded"
    fields = {"message": message, "type": kind, "param": param, "code": code}
    return json_text.encode({"error": fields})
