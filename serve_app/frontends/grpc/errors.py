"""Errors as gRPC statuses."""

from typing import Any

import grpc

from serve_app.core.errors import Code, RequestError

_STATUSES = {
    Code.UNKNOWN: grpc.StatusCode.UNKNOWN,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
    Code.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.INVALID_ARG: grpc.StatusCode.INVALID_ARGUMENT,
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Code.CANCELLED: grpc.StatusCode.CANCELLED,
}
# A status travels as a header, escaped to three times its size. Clients refuse more than 8 KiB.
_MAX_DETAIL_BYTES = 2500


def set_status(context: Any, error: RequestError) -> None:
    context.set_code(_STATUSES[error.code])
    context.set_details(str(error).encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore"))
