"""Access control for gRPC: metadata as headers, and restricted methods."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias

import grpc

from serve_app.config.access_rules import Category
from serve_app.frontends.access import AccessControl, Restriction

Table: TypeAlias = dict[Category, dict[str, Any]]
"""A service's handlers, by category and method."""


class Metadata:
    """Headers that are fetched only if someone asks, since gRPC copies them all each time."""

    __slots__ = ("_fetch",)

    def __init__(self, fetch: Any) -> None:
        self._fetch = fetch

    def header(self, name: bytes) -> bytes | None:
        wanted = name.decode()
        return next((_bytes(value) for key, value in self._fetch() or () if key == wanted), None)

    def all_headers(self) -> Iterable[tuple[bytes, bytes]]:
        return [(_bytes(key), _bytes(value)) for key, value in self._fetch() or ()]


def _bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


class RestrictedServices(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Chooses a call's handler from its headers, before gRPC has read any message."""

    def __init__(self, access: AccessControl, services: dict[str, Table]) -> None:
        self._methods = {
            f"/{service}/{name}": (access.restriction(category), handler)
            for service, table in services.items()
            for category, methods in table.items()
            for name, handler in methods.items()
        }

    def service(self, call: Any) -> Any:
        restriction, handler = self._methods.get(call.method, (None, None))
        if restriction is None or restriction.allows(Metadata(lambda: call.invocation_metadata)):
            return handler
        # As a stream, whatever the method is: for a unary handler, gRPC reads the message first.
        return grpc.stream_stream_rpc_method_handler(partial(_refuse, restriction))


async def _refuse(restriction: Restriction, messages: Any, context: Any) -> None:
    context.set_code(grpc.StatusCode.UNAVAILABLE)  # As in Triton.
    context.set_details(restriction.refusal)
