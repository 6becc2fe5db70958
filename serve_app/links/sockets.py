"""Giving a channel its socket: a Unix socket within a node, and TCP between nodes.

The ids of a channel's two ends are random, and pass between the processes in the actor call that
opens it. Each end proves itself on the socket with the other's id, which is good for one socket.
"""

import asyncio
import contextlib
import hmac
import os
import ssl
import uuid
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from serve_app.core.errors import LoadError, describe
from serve_app.core.log import logger
from serve_app.core.runtime_folder import runtime_folder
from serve_app.links.channel import Address, Channel, open_channels
from serve_app.links.frame_socket import FrameSocket

_HANDSHAKE_S = 10
_BACKLOG = 2048
_MOST_STRANGERS = 512
"""Past this many accepted sockets that have sent no secret, the oldest is closed."""
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 300


class LinkTls(NamedTuple):
    """Both ends show a certificate, and the listener's must name its address."""

    server: ssl.SSLContext
    client: ssl.SSLContext

    @classmethod
    def load(cls, cert: str, key: str, authority: str) -> Self:
        tls = cls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        for context in tls:
            context.load_cert_chain(cert, key)
            context.load_verify_locations(authority)
            context.verify_mode = ssl.CERT_REQUIRED
        return tls


class Listener:
    """A process's listening sockets. If it cannot have one, its callers take the next best way."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._servers: list[asyncio.Server] = []
        self._path: Path | None = None
        self._strangers: dict[FrameSocket, asyncio.TimerHandle] = {}

    async def open_local(self) -> str | None:
        try:
            folder = runtime_folder()
            for stale in folder.glob("*-*.socket"):  # Left by processes that were killed.
                if not psutil.pid_exists(int(stale.name.partition("-")[0])):
                    stale.unlink(missing_ok=True)
            path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.socket"
            self._servers.append(await self._loop.create_unix_server(self._accept, str(path)))
        except (OSError, LoadError) as error:
            logger.warning("the local link is off, for want of a socket: %s", error)
            return None
        self._path = path
        return str(path)

    async def open_tcp(self, host: str, tls: LinkTls | None) -> tuple[str, int] | None:
        try:
            server = await self._loop.create_server(
                self._accept, host, 0, backlog=_BACKLOG, ssl=tls.server if tls else None
            )
        except OSError as error:
            logger.warning("the TCP link is off, for want of a port on %s: %s", host, error)
            return None
        self._servers.append(server)
        return host, server.sockets[0].getsockname()[1]

    def close(self) -> None:
        for server in self._servers:
            server.close()
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _accept(self) -> FrameSocket:
        if len(self._strangers) >= _MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        socket = FrameSocket(self._identify)
        self._strangers[socket] = self._loop.call_later(_HANDSHAKE_S, self._turn_away, socket)
        return socket

    def _turn_away(self, socket: FrameSocket) -> None:
        self._strangers.pop(socket).cancel()
        socket.close()

    def _identify(self, secret: bytes, socket: FrameSocket) -> Channel | None:
        self._strangers.pop(socket).cancel()
        channel = open_channels.get(secret.decode("latin-1"))
        if channel is None or channel.has_socket:
            return None
        socket.send_secret(channel.peer_id.encode())
        channel.use_socket(socket)
        return channel


class Dialer:
    def __init__(self, node: str, tls: LinkTls | None) -> None:
        self._node = node
        self._tls = tls.client if tls else None
        self._warned_of: set[str] = set()

    async def connect(self, channel: Channel, address: Address) -> None:
        """Try until the channel has a socket or has closed. Its frames go by call meanwhile."""
        if address.socket and address.node == self._node:
            try:
                await _Handshake(channel).over_unix_socket(address.socket)
            except OSError as error:  # As when a replica has a container of its own.
                logger.debug("a replica's socket is out of reach: %s", error)
        pause_s = _FIRST_PAUSE_S
        while address.tcp and not (channel.has_socket or channel.closed):
            try:
                await _Handshake(channel).over_tcp(*address.tcp, self._tls)
            except OSError as error:
                if pause_s > _FIRST_PAUSE_S and not channel.closed:  # So it has not just died.
                    self._warn(*address.tcp, error)
                await asyncio.sleep(pause_s)
                pause_s = min(4 * pause_s, _LONGEST_PAUSE_S)

    def _warn(self, host: str, port: int, error: OSError) -> None:
        if host not in self._warned_of:
            self._warned_of.add(host)
            logger.warning(
                "Port %d of node %s cannot be reached (%s), so requests go there by Ray's actor "
                "calls, which are slower. Let the nodes reach one another on all TCP ports, or set "
                "tcp_link to false.",
                *(port, host, describe(error)),
            )


class _Handshake:
    """The dialling end of one attempt at a socket."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._socket = FrameSocket(self._identify)
        self._ended = asyncio.Event()

    async def over_unix_socket(self, path: str) -> None:
        await self._channel.loop.create_unix_connection(lambda: self._socket, path)
        await self._exchange_secrets()

    async def over_tcp(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        async with asyncio.timeout(_HANDSHAKE_S):
            await self._channel.loop.create_connection(lambda: self._socket, host, port, ssl=tls)
        await self._exchange_secrets()

    async def _exchange_secrets(self) -> None:
        """This has no time limit, since the other end uses the socket once it has the secret."""
        self._socket.send_secret(self._channel.peer_id.encode())
        while not (self._ended.is_set() or self._channel.closed):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _HANDSHAKE_S)
        if not self._channel.has_socket:
            self._socket.close()
            raise ConnectionRefusedError("the other end did not prove itself")

    def _identify(self, secret: bytes, socket: FrameSocket) -> Channel | None:
        self._ended.set()
        if not hmac.compare_digest(secret, self._channel.id.encode()):
            return None
        if socket.is_local:
            socket.read_to_the_end()
        self._channel.use_socket(socket)
        return self._channel
