"""An HTTP request as the routes see it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import msgspec

from serve_app.core.tensors import Buffer
from serve_app.protocol import json_text

JSON = b"Content-Type: application/json\r\n"


class Exchange(msgspec.Struct, eq=False):
    """One request, and the means to answer it."""

    connection: "Responder"
    method: bytes = b""
    target: bytes = b""
    headers: dict[bytes, bytes] = msgspec.field(default_factory=dict)
    """Exchanges may share these, so do not change them."""
    body: Buffer = b""
    keep_alive: bool = False
    knows_chunks: bool = False
    on_abort: Callable[[], object] | None = None
    """Called if the client leaves before it has its answer."""
    spellings: dict[bytes, bytes] | None = None
    """The names of `headers` as they were sent. Kept only if headers are forwarded."""

    def header(self, name: bytes) -> bytes | None:
        return self.headers.get(name)

    def all_headers(self) -> Iterable[tuple[bytes, bytes]]:
        spellings = self.spellings or {}
        return [(spellings.get(name, name), value) for name, value in self.headers.items()]

    def respond(self, status: int, parts: Sequence[Buffer] = (), headers: bytes = JSON) -> None:
        self.on_abort = None
        self.connection.respond(self, status, parts, headers)

    def fail(self, status: int, message: str, headers: bytes = b"") -> None:
        self.respond(status, [error_body(message)], JSON + headers)


class Responder(Protocol):
    """The way back to a client. `HttpConnection` describes the methods."""

    def respond(
        self, exchange: Exchange, status: int, parts: Sequence[Buffer], headers: bytes
    ) -> None: ...

    def start_stream(self, exchange: Exchange, status: int, headers: bytes) -> None: ...

    async def stream(self, exchange: Exchange, data: bytes) -> None: ...

    def end_stream(self, exchange: Exchange) -> None: ...


def error_body(message: str) -> bytes:
    return json_text.encode({"error": message})
