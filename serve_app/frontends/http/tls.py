"""Ways around the quirks of asyncio's TLS transport."""

import asyncio
import contextlib
import socket
from typing import Any

from serve_app.config.tls import Tls
from serve_app.core.tensors import Buffer

_CLOSING_S = 600
"""How long a TLS connection may take to close, and so a slow client to read its last answer."""
_PIECE_BYTES = 2**20


def transport_options(tls: Tls | None) -> dict[str, Any]:
    return {"ssl": tls.context(), "ssl_shutdown_timeout": _CLOSING_S} if tls else {}


def skip_close_notify(transport: asyncio.Transport) -> None:
    """Stop a closed transport waiting for a close_notify, which an idle client never sends.

    Ending its input ends that wait, and unlike an abort loses nothing that is still unsent.
    """
    sock = transport.get_extra_info("socket")
    if sock is not None and sock.fileno() >= 0 and not transport.get_write_buffer_size():
        with (
            contextlib.suppress(OSError),
            socket.fromfd(sock.fileno(), sock.family, sock.type) as s,
        ):
            s.shutdown(socket.SHUT_RD)


def write_in_pieces(transport: asyncio.Transport, parts: list[Buffer]) -> None:
    """Write in pieces, since TLS passes one write on whole, uncounted and with no pause."""
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            transport.write(memoryview(part)[start : start + _PIECE_BYTES])
