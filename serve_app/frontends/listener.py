"""A listening socket that can leave a shared port without resetting a connection."""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any

from serve_app.core.tasks import spawn

_BACKLOG = 4096
_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_HANDSHAKE_S = 0.01
_TLS_CLOSING_S = 600
"""How long a TLS connection may take to close, and so a slow client to read its last answer."""


class Listener:
    def __init__(
        self, accept: Callable[[], asyncio.BaseProtocol], tls: ssl.SSLContext | None
    ) -> None:
        self._accept = accept
        self._tls: dict[str, Any] = {}
        if tls is not None:
            self._tls = {"ssl": tls, "ssl_shutdown_timeout": _TLS_CLOSING_S}
        self._server: asyncio.Server

    @property
    def has_tls(self) -> bool:
        return bool(self._tls)

    async def start(self, address: str, port: int, client_timeout_s: float) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            self._accept, address.strip("[]"), port, reuse_port=True, backlog=_BACKLOG, **self._tls
        )
        for each in self._server.sockets:
            _time_out_readers(each, client_timeout_s)

    def close(self) -> None:
        self._server.close()

    async def hand_over(self) -> None:
        """Close the port without resetting the connections that wait in its accept queue.

        It first drops new packets, and accepts those. A client that was dropped retries by itself.
        """
        sockets = [socket.fromfd(s.fileno(), s.family, s.type) for s in self._server.sockets]
        self._server.close()
        for each in sockets:
            each.setblocking(False)
            _drop_packets(each, True)
        await asyncio.sleep(_HANDSHAKE_S)
        waiting = []
        for each in sockets:
            with each, contextlib.suppress(OSError):
                while True:
                    waiting.append(each.accept()[0])
        for client in waiting:
            _drop_packets(client, False)
            if self._tls:  # A client that is slow to shake hands must not hold up the others.
                spawn(self._adopt(client))
            else:
                await self._adopt(client)

    async def _adopt(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._accept, client, **self._tls)


class HangUp(asyncio.Protocol):
    """For a connection beyond the limit."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def skip_close_notify(transport: asyncio.Transport) -> None:
    """Stop a closed TLS transport waiting for a close_notify, which an idle client never sends.

    Ending its input ends that wait, and unlike an abort loses nothing that is still unsent.
    """
    sock = transport.get_extra_info("socket")
    if sock is not None and sock.fileno() >= 0 and not transport.get_write_buffer_size():
        with contextlib.suppress(OSError):  # noqa: SIM117
            with socket.fromfd(sock.fileno(), sock.family, sock.type) as duplicate:
                duplicate.shutdown(socket.SHUT_RD)


def _time_out_readers(listener: Any, timeout_s: float) -> None:
    """Have the kernel, which alone sees it, drop this listener's clients that stop reading."""
    if sys.platform == "linux":
        milliseconds = min(2**31 - 1, max(1, round(1000 * timeout_s)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _drop_packets(sock: socket.socket, drop: bool) -> None:
    """Linux drops the packets whose time to live is below a socket's minimum."""
    least_ttl = 255 if drop else 0
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, least_ttl)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, least_ttl)
