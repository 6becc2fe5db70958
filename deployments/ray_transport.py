"""Channels between Serve replicas: opening them, actor calls, and Ray's object store.

The calls go to a replica's actor and not through a Serve handle; docs/architecture.md says why.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np
import ray

from deployments.ray_compat import call_in, replica_named, this_actor
from serve_app.config.settings import Settings
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Array, Buffer, Reference
from serve_app.links.busy_polling import BusyPoller
from serve_app.links.channel import Address, Channel, MessageHandler, frame_by_call, new_channel_id
from serve_app.links.sockets import Dialer, LinkTls, Listener
from serve_app.links.wire import Attachment, needs_reference

Accept = Callable[[Channel, Any], MessageHandler]
"""Gets each channel that another process opens, with the greeting that it gave to `dial`."""
_SOCKET_WAIT_S = 1
"""How long a new channel holds its frames for a socket, which a firewall may never allow."""

if np.__version__.startswith("1."):
    # In a model's own environment. Other processes' arrays in the store name NumPy 2's module.
    sys.modules["numpy._core.numeric"] = sys.modules["numpy.core.numeric"]


class RayTransport:
    listening: ClassVar["RayTransport"]
    """The transport that listens in this process. An actor call has no other way to find it."""

    def __init__(self, busy_poll_us: int = 0) -> None:
        self.node: str = ray.get_runtime_context().get_node_id()
        self._loop = asyncio.get_running_loop()
        self._tls = _tls_of_ray()
        self._listener = Listener()
        self._dialer = Dialer(self.node, self._tls)
        self.poller = BusyPoller(self._loop, busy_poll_us)

    async def listen(self, accept: Accept, settings: Settings) -> Address:
        self._accept = accept
        RayTransport.listening = self
        socket = tcp = None
        if settings.local_link:
            socket = await self._listener.open_local()
        if settings.tcp_link:
            tcp = await self._listener.open_tcp(ray.util.get_node_ip_address(), self._tls)
        return Address(str(ray.get_runtime_context().get_actor_name()), self.node, socket, tcp)

    def stop_listening(self) -> None:
        self._listener.close()

    def dial(self, address: Address, handler: MessageHandler, greeting: Any = None) -> Channel:
        """Open a channel. It takes messages at once, and sends them when it has opened."""
        channel = Channel(new_channel_id(), new_channel_id(), self._loop, self.poller)
        channel.start(handler, self._open(channel, address, greeting))
        return channel

    async def _open(self, channel: Channel, address: Address, greeting: Any) -> None:
        try:
            peer = channel.peer = _Actor(await asyncio.to_thread(replica_named, address.actor))
        except ValueError:
            raise ConnectionRefusedError(f"{address.actor} is gone") from None
        await peer.call(_dialled, channel.peer_id, channel.id, this_actor(), greeting)
        await asyncio.wait([spawn(self._dialer.connect(channel, address))], timeout=_SOCKET_WAIT_S)

    def dialled(self, id: str, peer_id: str, caller: Any, greeting: Any) -> None:
        channel = Channel(id, peer_id, self._loop, self.poller)
        channel.peer = _Actor(caller)
        self._loop.call_soon_threadsafe(lambda: channel.start(self._accept(channel, greeting)))


def _tls_of_ray() -> LinkTls | None:
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    names = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
    return LinkTls.load(*(os.environ[name] for name in names))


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
