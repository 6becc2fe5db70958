"""An ordered, two-way channel of messages between two processes.

A frame goes by actor call, which works across nodes and keeps references to the object store
alive. Where the two also share a Unix socket, a frame takes that instead, unless it needs the
store. Frames are numbered, so their order holds either way.
"""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from time import monotonic
from typing import NamedTuple, Protocol, cast

from serve_app.core import offload
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Buffer
from serve_app.links.busy_polling import BusyPoller
from serve_app.links.frame_socket import FrameSocket
from serve_app.links.wire import Attachment, Close, Frame, Message, decode_frame

_PING_PERIOD_S = 1
_IDLE_PING_PERIOD_S = 30
_FULL_FRAME_MESSAGES, _FULL_FRAME_BYTES = 16, 2**20
_BUSY_TURN_S, _LONGEST_HOLD_S = 100e-6, 2e-3
_MAX_UNSENT_MESSAGES = 50_000
_MAX_UNSENT_BYTES = 2**30

open_channels: dict[str, "Channel"] = {}
"""This process's open channels, by id. An actor call has no other way to find one."""


class Address(NamedTuple):
    """Where a process listens for channels."""

    actor: str
    node: str
    socket: str | None


class Peer(Protocol):
    """The process at the other end of a channel, as an actor call reaches it."""

    async def deliver(self, id: str, frame: bytes | None, attachments: list[Attachment]) -> bool:
        """Call `frame_by_call` in the peer. Raises ConnectionError if the peer has died."""


class Transport(Protocol):
    """What opens channels: `RayTransport`, or a stand-in that needs no cluster."""

    node: str

    def dial(self, address: Address, handler: "MessageHandler") -> "Channel": ...


class MessageHandler(Protocol):
    """What uses one end of a channel."""

    @property
    def needs_pings(self) -> bool:
        """Whether it needs to hear of the other end's death now, and not only when it sends."""

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None: ...

    def channel_closed(self, unsent: list[Message]) -> None:
        """`unsent` has the messages that never left this process."""


class Channel:
    def __init__(
        self, id: str, loop: asyncio.AbstractEventLoop, poller: BusyPoller | None = None
    ) -> None:
        """Any thread may make a channel. `start` comes next, on the loop."""
        self.id = self.peer_id = id
        """The two ends need different ids, since a process may open a channel to itself."""
        self.loop = loop
        self.closed = self.has_socket = False
        self.peer: Peer
        self._poller = poller
        self._handler: MessageHandler
        self._socket: FrameSocket | None = None
        self._unsent = Frame()
        self._flush_pending = self._calling = self._closing = False
        self._sent = self._received = 0
        self._turn_began = self._frame_began = 0.0
        self._pinged_at = monotonic()
        self._unsent_delivery: asyncio.Future[bool] | None = None
        self._sent_delivery: asyncio.Future[bool] | None = None
        self._out_of_order: dict[int, tuple[list[Message], Sequence[Attachment]]] = {}
        open_channels[id] = self

    def start(self, handler: MessageHandler, opening: Awaitable[None] | None = None) -> None:
        """Pass messages to `handler` from now on. Nothing is sent until `opening` is done."""
        self._handler = handler
        if opening is not None:
            self._hold_frames_during(opening)
        self.loop.call_later(_PING_PERIOD_S, self._ping)

    async def connect_socket(self, path: str) -> None:
        try:
            _, socket = await self.loop.create_unix_connection(lambda: FrameSocket(self), path)
        except OSError as error:  # As when a replica has a container of its own.
            logger.debug("a replica's socket is out of reach: %s", error)
        else:
            socket.write(self.peer_id.encode())
            self.use_socket(socket)

    def use_socket(self, socket: FrameSocket) -> None:
        self._socket, self.has_socket = socket, True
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
            if len(unsent.messages) >= _FULL_FRAME_MESSAGES or unsent.nbytes >= _FULL_FRAME_BYTES:
                self.flush()
        return self._unsent

    def send(self, message: Message) -> None:
        self.next_frame().messages.append(message)

    def flush_to_socket(self) -> bool:
        """Send now. Gives whether all has left, so that it arrives even if this process dies."""
        self.flush()
        return self._socket is not None and self._is_free() and not self._unsent.messages

    def delivery(self) -> asyncio.Future[bool]:
        """Whether the next frame has left this process for good, or the channel closed first."""
        self.next_frame()
        delivery = self._unsent_delivery = self._unsent_delivery or self.loop.create_future()
        if self.closed:
            self._end_deliveries()
        return delivery

    def _is_free(self) -> bool:
        socket = self._socket
        return not (self.closed or self._calling) and (socket is None or socket.writable)

    def _flush_unless_busy(self) -> None:
        """Hold the frame while the loop is busy: more will come, and a frame costs both ends."""
        now = monotonic()
        if now - self._turn_began > _BUSY_TURN_S and now - self._frame_began < _LONGEST_HOLD_S:
            self._turn_began = now
            self.loop.call_soon(self._flush_unless_busy)
        else:
            self._flush_pending = False
            self.flush()

    def flush(self) -> None:
        if not self._is_free():
            return
        if self._sent_delivery is not None:
            self._sent_delivery.set_result(True)
        self._sent_delivery, self._unsent_delivery = self._unsent_delivery, None
        frame, socket = self._unsent, self._socket
        if frame.messages:
            self._unsent = Frame()
            if socket is None or frame.needs_store:
                self._hold_frames_during(self._send_by_call(frame, self._sent))
            else:
                socket.write(frame.encode(self._sent), cast("list[Buffer]", frame.attachments))
                self._poll_for_next(frame.messages, sent=True)
            self._sent += 1
        if self._sent_delivery is not None:
            self.flush()

    async def _send_by_call(self, frame: Frame, number: int) -> None:
        if frame.unpacked:
            await offload.in_thread(frame.pack_strings)
        await self._call(frame.encode(number), frame.attachments)

    async def _call(self, data: bytes | None, attachments: list[Attachment]) -> None:
        if not await self.peer.deliver(self.peer_id, data, attachments):
            self._close()

    def _hold_frames_during(self, work: Awaitable[None]) -> None:
        """Send nothing until a call is over, so that the messages of that time share a frame."""
        self._calling = True
        spawn(self._flush_after(work))

    async def _flush_after(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            level = logging.DEBUG if isinstance(error, ConnectionError) else logging.ERROR
            logger.log(level, "a link broke: %s", error)
            self._close()
        self._calling = False
        self.flush()

    def _ping(self) -> None:
        if self.closed:
            return
        overdue = monotonic() - self._pinged_at > _IDLE_PING_PERIOD_S
        needs_pings = overdue or self._closing or self._handler.needs_pings
        if needs_pings and self._socket is None and not self._calling:  # A socket tells by closing.
            self._pinged_at = monotonic()
            self._hold_frames_during(self._call(None, []))
        self.loop.call_later(_PING_PERIOD_S, self._ping)

    # Receiving.

    def frame_received(self, frame: Buffer, attachments: Sequence[Attachment]) -> None:
        number, messages = decode_frame(frame)
        self._poll_for_next(messages, sent=False)
        self._out_of_order[number] = (messages, attachments)
        while self._received in self._out_of_order:
            messages, attachments = self._out_of_order.pop(self._received)
            self._received += 1
            for message in messages:
                if isinstance(message, Close):
                    self._close()
                if not self.closed:
                    self._handler.message_received(message, attachments)

    def _poll_for_next(self, messages: list[Message], sent: bool) -> None:
        """A frame of many messages comes from a busy process, which needs no polling."""
        if self._poller is not None and len(messages) <= 2:
            self._poller.note_frame(sent)

    def socket_writable(self) -> None:
        self.flush()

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
            unsent, self._unsent, self._out_of_order = self._unsent, Frame(), {}
            self._end_deliveries()
            if self._socket is not None:
                self._socket.close()
            self._handler.channel_closed(unsent.messages)

    def _end_deliveries(self) -> None:
        for delivery in (self._sent_delivery, self._unsent_delivery):
            if delivery is not None:
                delivery.set_result(False)
        self._sent_delivery = self._unsent_delivery = None


def flush_channels() -> None:
    """Send the frames that are being held for more messages."""
    for channel in list(open_channels.values()):
        if channel._flush_pending:
            channel.flush()


def frame_by_call(id: str, frame: bytes | None, attachments: Sequence[Attachment]) -> bool:
    """Take a frame, or a ping, on any thread. Gives whether the channel is still open."""
    channel = open_channels.get(id)
    if channel is not None and frame is not None:
        channel.loop.call_soon_threadsafe(channel.frame_received, frame, attachments)
    return channel is not None


def attach_socket(id: str, socket: FrameSocket) -> Channel | None:
    """Give an accepted socket to the channel that its first frame names."""
    channel = open_channels.get(id)
    if channel is not None:
        channel.use_socket(socket)
    return channel
