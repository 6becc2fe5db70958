"""Channels between Serve replicas: opening them, actor calls, and Ray's object store.

The calls go to a replica's actor and not through a Serve handle; docs/architecture.md says why.
"""

import asyncio
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
import psutil
import ray

from deployments.ray_compat import call_in, replica_named, this_actor
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.runtime_folder import runtime_folder
from serve_app.core.tensors import Array, Buffer, Reference
from serve_app.links.busy_polling import BusyPoller
from serve_app.links.channel import Address, Channel, MessageHandler, attach_socket, frame_by_call
from serve_app.links.frame_socket import FrameSocket
from serve_app.links.wire import Attachment, needs_reference

Accept = Callable[[Channel, Any], MessageHandler]
"""Gets each channel that another process opens, with the greeting that it gave to `dial`."""

if np.__version__.startswith("1."):
    # In a model's own environment. Other processes' arrays in the store name NumPy 2's module.
    sys.modules["numpy._core.numeric"] = sys.modules["numpy.core.numeric"]


class RayTransport:
    listening: ClassVar["RayTransport"]
    """The transport that listens in this process. An actor call has no other way to find it."""

    def __init__(self, busy_poll_us: int = 0) -> None:
        self.node: str = ray.get_runtime_context().get_node_id()
        self._loop = asyncio.get_running_loop()
        self._socket: Path | None = None
        self.poller = BusyPoller(self._loop, busy_poll_us)

    async def listen(self, accept: Accept, local_link: bool) -> Address:
        self._accept = accept
        RayTransport.listening = self
        if local_link:
            try:
                self._socket = await self._open_socket()
            except (OSError, LoadError) as error:
                logger.warning("the local link is off, for want of a socket: %s", error)
        actor = str(ray.get_runtime_context().get_actor_name())
        return Address(actor, self.node, str(self._socket) if self._socket else None)

    async def _open_socket(self) -> Path:
        folder = runtime_folder()
        for stale in folder.glob("*-*.socket"):  # Left by processes that were killed.
            if not psutil.pid_exists(int(stale.name.partition("-")[0])):
                stale.unlink(missing_ok=True)
        path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.socket"
        self._server = await self._loop.create_unix_server(
            lambda: FrameSocket(identify=attach_socket), str(path)
        )
        return path

    def stop_listening(self) -> None:
        if self._socket is not None:
            self._server.close()
            self._socket.unlink(missing_ok=True)

    def dial(self, address: Address, handler: MessageHandler, greeting: Any = None) -> Channel:
        """Open a channel. It takes messages at once, and sends them when it has opened."""
        channel = Channel(uuid.uuid4().hex, self._loop, self.poller)
        channel.peer_id = uuid.uuid4().hex
        channel.start(handler, self._open(channel, address, greeting))
        return channel

    async def _open(self, channel: Channel, address: Address, greeting: Any) -> None:
        try:
            peer = channel.peer = _Actor(await asyncio.to_thread(replica_named, address.actor))
        except ValueError:
            raise ConnectionRefusedError(f"{address.actor} is gone") from None
        await peer.call(_dialled, channel.peer_id, channel.id, this_actor(), greeting)
        if address.socket and address.node == self.node:
            await channel.connect_socket(address.socket)

    def dialled(self, id: str, peer_id: str, caller: Any, greeting: Any) -> None:
        channel = Channel(id, self._loop, self.poller)
        channel.peer, channel.peer_id = _Actor(caller), peer_id
        self._loop.call_soon_threadsafe(lambda: channel.start(self._accept(channel, greeting)))


class _Actor:
    """The `Peer` of a channel, reached through its Ray actor handle."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await call_in(self._handle, function, *args)
        except ray.exceptions.RayActorError as error:
            raise ConnectionResetError(str(error)) from None

    async def deliver(self, id: str, frame: bytes | None, attachments: list[Attachment]) -> bool:
        if any(map(needs_reference, attachments)):
            attachments = await asyncio.to_thread(_for_call, attachments)
        else:
            attachments = _for_call(attachments)
        return bool(await self.call(_deliver, id, frame, attachments))


def _dialled(_: object, id: str, peer_id: str, caller: Any, greeting: Any) -> None:
    RayTransport.listening.dialled(id, peer_id, caller, greeting)


def _deliver(_: object, id: str, frame: bytes | None, attachments: list[Attachment]) -> bool:
    return frame_by_call(id, frame, attachments)


def _for_call(attachments: list[Attachment]) -> list[Attachment]:
    sent: list[Attachment] = []
    for each in attachments:
        if not isinstance(each, Buffer):
            sent.append(each)
        elif needs_reference(each):
            sent.append(put_in_store(np.frombuffer(each, np.uint8)))
        else:
            sent.append(bytes(each))
    return sent


def put_in_store(data: Array) -> Reference:
    """Put bytes in the object store. If it is full, only the request that reads them fails."""
    try:
        return ray.put(data)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        logger.error("a tensor could not be stored: %s", error)
        return _Unstored()


class _Unstored:
    def future(self) -> NoReturn:
        raise MemoryError
