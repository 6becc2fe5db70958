"""An ordered, two-way line of messages between two Serve replicas.

A frame goes by actor call, which works across nodes and keeps references to the object store
alive. Where the two also share a Unix socket, a frame takes that instead, unless it needs the
store. Frames are numbered, so their order holds either way.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from time import monotonic
from typing import Any, NoReturn, Protocol, cast

import numpy as np
import ray
from ray.actor import ActorHandle

from deployments.links.frame_socket import FrameSocket
from deployments.links.wire import Attachment, Close, Frame, Message, decode_frame
from deployments.ray_compat import call_in
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Array, Buffer, Reference

_PING_PERIOD_S = 1
_EARLY_MESSAGES, _EARLY_BYTES = 16, 2**20
_BUSY_TURN_S, _LONGEST_HOLD_S = 100e-6, 2e-3
_MAX_UNSENT_MESSAGES = 50_000
_MAX_UNSENT_BYTES = 2**30

open_channels: dict[str, "Channel"] = {}
"""This process's ends, by id. An actor call has no other way to find one."""


class MessageHandler(Protocol):
    """What uses one end of a channel."""

    @property
    def needs_pings(self) -> bool:
        """Whether it needs to hear of the other end's death now, and not only when it sends."""

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None: ...

    def channel_closed(self) -> None: ...


class Channel:
    def __init__(self, id: str, loop: asyncio.AbstractEventLoop) -> None:
        """This touches no loop, so any thread may call it. `start` comes next, on the loop."""
        self.id = id
        self.loop = loop
        self.closed = False
        self.peer: ActorHandle[Any]
        self._handler: MessageHandler
        self._socket: FrameSocket | None = None
        self._unsent = Frame()
        self._flush_pending = self._calling = self._closing = False
        self._sent = self._received = 0
        self._turn_began = self._frame_began = 0.0
        self._early: dict[int, tuple[list[Message], Sequence[Attachment]]] = {}
        open_channels[id] = self

    def start(self, handler: MessageHandler, opening: Awaitable[None] | None = None) -> None:
        """Nothing is sent until `opening` is done."""
        self._handler = handler
        if opening is not None:
            self._occupy(opening)
        self.loop.call_later(_PING_PERIOD_S, self._ping)

    def use_socket(self, socket: FrameSocket) -> None:
        self._socket = socket
        if self.closed:
            socket.close()

    # Sending.

    @property
    def congested(self) -> bool:
        unsent = self._unsent
        return len(unsent.messages) >= _MAX_UNSENT_MESSAGES or unsent.nbytes >= _MAX_UNSENT_BYTES

    def next_frame(self) -> Frame:
        """The frame to add to. It leaves after this turn of the loop, or a few more.

        On a socket it leaves sooner if it holds much, so that both ends work at once.
        """
        if not self._flush_pending:
            self._flush_pending = True
            self._turn_began = self._frame_began = monotonic()
            self.loop.call_soon(self._flush_unless_busy)
        elif self._socket is not None:
            unsent = self._unsent
            if len(unsent.messages) >= _EARLY_MESSAGES or unsent.nbytes >= _EARLY_BYTES:
                self._flush()
        return self._unsent

    def send(self, message: Message) -> None:
        self.next_frame().messages.append(message)

    def _flush_unless_busy(self) -> None:
        """After a long turn of the loop more is likely to come, and a frame costs both ends."""
        now = monotonic()
        if now - self._turn_began > _BUSY_TURN_S and now - self._frame_began < _LONGEST_HOLD_S:
            self._turn_began = now
            self.loop.call_soon(self._flush_unless_busy)
        else:
            self._flush_pending = False
            self._flush()

    def _flush(self) -> None:
        frame, socket = self._unsent, self._socket
        if self.closed or self._calling or not frame.messages or (socket and not socket.writable):
            return
        self._unsent = Frame()
        data = frame.encode(self._sent)
        self._sent += 1
        if socket is None or frame.needs_store:
            self._occupy(self._send_by_call(data, frame.attachments))
        else:
            socket.write(data, cast("list[Buffer]", frame.attachments))

    async def _send_by_call(self, data: bytes | None, attachments: list[Attachment]) -> None:
        references = await asyncio.to_thread(_store, attachments) if attachments else []
        if not await call_in(self.peer, _deliver, self.id, data, references):
            self._close()

    def _occupy(self, work: Awaitable[None]) -> None:
        """One call at a time, so that the messages which wait meanwhile share the next."""
        self._calling = True
        spawn(self._flush_after(work))

    async def _flush_after(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            died = isinstance(error, ray.exceptions.RayActorError | ConnectionError)
            (logger.debug if died else logger.error)("a link broke: %s", error)
            self._close()
        self._calling = False
        self._flush()

    def _ping(self) -> None:
        if self.closed:
            return
        needs_pings = self._closing or self._handler.needs_pings
        if needs_pings and self._socket is None and not self._calling:
            self._occupy(self._send_by_call(None, []))
        self.loop.call_later(_PING_PERIOD_S, self._ping)

    # Receiving.

    def frame_received(self, frame: Buffer, attachments: Sequence[Attachment]) -> None:
        number, messages = decode_frame(frame)
        self._early[number] = (messages, attachments)
        while self._received in self._early:
            messages, attachments = self._early.pop(self._received)
            self._received += 1
            for message in messages:
                if isinstance(message, Close):
                    self._close()
                if not self.closed:
                    self._handler.message_received(message, attachments)

    def socket_writable(self) -> None:
        self._flush()

    def socket_closed(self) -> None:
        self._close()

    # Closing.

    def close(self) -> None:
        """Have the other end close, after all that was sent before. This end then follows."""
        self.send(Close())
        self._closing = True

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            del open_channels[self.id]
            self._unsent, self._early = Frame(), {}
            if self._socket is not None:
                self._socket.close()
            self._handler.channel_closed()


def _store(attachments: list[Attachment]) -> list[Reference]:
    return [
        put_in_store(np.frombuffer(each, np.uint8)) if isinstance(each, Buffer) else each
        for each in attachments
    ]


def put_in_store(data: Array) -> Reference:
    """If the store is full, only the request that reads this tensor fails."""
    try:
        return ray.put(data)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        logger.error("a tensor could not be stored: %s", error)
        return _Unstored()


class _Unstored:
    def future(self) -> NoReturn:
        raise MemoryError


def _deliver(_: object, id: str, frame: bytes | None, attachments: Sequence[Attachment]) -> bool:
    """The receiving end of an actor call. Gives whether the channel is still open."""
    channel = open_channels.get(id)
    if channel is not None and frame is not None:
        channel.loop.call_soon_threadsafe(channel.frame_received, frame, attachments)
    return channel is not None
