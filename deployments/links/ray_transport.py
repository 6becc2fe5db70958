"""Opening channels: one process listens, and others dial its address."""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import psutil
import ray
from ray.actor import ActorHandle

from deployments.links.channel import Channel, MessageHandler, open_channels
from deployments.links.frame_socket import FrameSocket
from deployments.ray_compat import call_in, replica_named, this_actor
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.runtime_folder import runtime_folder


@dataclass(frozen=True)
class Address:
    actor: str
    """Its name."""
    node: str
    socket: str | None

    @property
    def is_local(self) -> bool:
        return self.node == str(ray.get_runtime_context().get_node_id())


class Listener:
    """A process has at most one. `accept` is given each new channel, and the dialler's greeting."""

    current: ClassVar["Listener"]

    def __init__(self, accept: Callable[[Channel, Any], MessageHandler]) -> None:
        self._accept = accept
        self._loop = asyncio.get_running_loop()
        self._socket: Path | None = None
        Listener.current = self

    async def listen(self, local_link: bool) -> Address:
        if local_link:
            try:
                self._socket = await self._open_socket()
            except (OSError, LoadError) as error:
                logger.warning("the local link is off, for want of a socket: %s", error)
        context, socket = ray.get_runtime_context(), str(self._socket) if self._socket else None
        return Address(str(context.get_actor_name()), context.get_node_id(), socket)

    async def _open_socket(self) -> Path:
        folder = runtime_folder()
        for stale in folder.glob("*-*.socket"):  # Left by processes that were killed.
            if not psutil.pid_exists(int(stale.name.partition("-")[0])):
                stale.unlink(missing_ok=True)
        path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.socket"
        self._server = await self._loop.create_unix_server(
            lambda: FrameSocket(identify=_attach), str(path)
        )
        return path

    def close(self) -> None:
        if self._socket is not None:
            self._server.close()
            self._socket.unlink(missing_ok=True)

    def dialled(self, id: str, caller: ActorHandle[Any], member: Any) -> None:
        channel = Channel(id, self._loop)
        channel.peer = caller
        self._loop.call_soon_threadsafe(lambda: channel.start(self._accept(channel, member)))


def _dialled(_: object, id: str, caller: ActorHandle[Any], member: Any) -> None:
    Listener.current.dialled(id, caller, member)


def _attach(id: str, socket: FrameSocket) -> Channel | None:
    channel = open_channels.get(id)
    if channel is not None:
        channel.use_socket(socket)
    return channel


def dial(address: Address, handler: MessageHandler, member: Any = None) -> Channel:
    """A channel that takes messages at once, and sends them when it has opened."""
    loop = asyncio.get_running_loop()
    channel = Channel(uuid.uuid4().hex, loop)

    async def opening() -> None:
        try:
            channel.peer = await asyncio.to_thread(replica_named, address.actor)
        except ValueError:
            raise ConnectionRefusedError(f"{address.actor} is gone") from None
        await call_in(channel.peer, _dialled, channel.id, this_actor(), member)
        if address.socket and address.is_local:
            try:
                _, socket = await loop.create_unix_connection(
                    lambda: FrameSocket(channel), address.socket
                )
            except OSError as error:  # As when a replica has a container of its own.
                logger.debug("a replica's socket is out of reach: %s", error)
            else:
                socket.write(channel.id.encode())
                channel.use_socket(socket)

    channel.start(handler, opening())
    return channel
