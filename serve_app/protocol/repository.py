"""The repository extension's messages, over HTTP and gRPC."""

import base64
from typing import Any

import msgspec

from serve_app.core import offload, parameters
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.tensors import Buffer
from serve_app.protocol import json_text
from serve_app.protocol.grpc_infer import read_parameters
from serve_app.repository.load_override import LoadOverride, read_override
from serve_app.routing.management import IndexEntry


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False
    parameters: dict[str, Any] | None = None


_decode = json_text.Decoder(_Body).decode


def _body(text: Buffer) -> _Body:
    return _Body() if text in (b"", b"null") else _decode(text)  # Some clients send null.


def ready_only(text: Buffer) -> bool:
    return _body(text).ready


def http_parameters(text: Buffer) -> dict[str, Any]:
    return _body(text).parameters or {}


def http_override(text: Buffer) -> LoadOverride | None:
    given = http_parameters(text)
    for key, value in given.items():
        if key.startswith("file:") and isinstance(value, str):
            try:
                given[key] = _from_base64(value)
            except ValueError:
                raise RequestError(f"parameter {quote(key)} is not base64") from None
    return read_override(given)


def _from_base64(text: str) -> bytes:
    """Decode base64 that may have white space in it, a chunk at a time."""
    parts, rest = [], ""
    for chunk in offload.chunks(text, offload.CHUNK_BYTES):
        rest += "".join(chunk.split())
        # Padding is valid only at the very end, so it stays in `rest`, with the group before it.
        end = max(len(rest.partition("=")[0]) // 4 - 1, 0) * 4
        parts.append(base64.b64decode(rest[:end], validate=True))
        rest = rest[end:]
        if len(rest) > offload.CHUNK_BYTES:
            raise ValueError
    return b"".join([*parts, base64.b64decode(rest, validate=True)])


def grpc_parameters(message: Any) -> dict[str, Any]:
    check_repository_name(message.repository_name)
    return read_parameters(message.parameters)


def check_repository_name(name: str) -> None:
    if name:
        raise RequestError("a call cannot name one repository", Code.UNSUPPORTED)


def refuse_version(version: str) -> None:
    if version:
        raise RequestError("a model loads and unloads whole; version_policy chooses its versions")


def with_dependents(given: dict[str, Any]) -> bool:
    return parameters.switch("unload_dependents", given.get("unload_dependents", False))


def index_entry(row: IndexEntry) -> dict[str, str]:
    return {
        key: str(value)
        for key, value in zip(row._fields, row, strict=True)
        if value not in ("", None)
    }
