"""An ordered, two-way channel of messages between two processes.

A frame goes over the channel's socket. It goes by actor call if there is no socket, or if it refers
to the object store, since a call keeps such references alive. Frames are numbered, so their order
holds either way.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Container, Sequence
from time import monotonic
from typing import NamedTuple, Protocol, cast

from serve_app.core import offload
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Buffer
from serve_app.links.busy_polling import BusyPoller
from serve_app.links.frame_socket import SECRET_BYTES, FrameSocket
from serve_app.links.wire import Attachment, Close, Confirm, Confirmed, Frame, Message, decode_frame

_PING_PERIOD_S = 1
_IDLE_PERIODS = 30
"""A channel on which nothing is awaited is pinged once in this many periods."""
_QUIET_PERIODS = 5
"""A TCP socket needs no ping until it has been silent for this many."""
_MOST_MISSED_HEARTBEATS = 20
_MOST_UNANSWERED_TRIES = 8
"""TCP takes about a minute for these. By itself it would go on for a quarter of an hour."""
_FEW_MESSAGES = 2
"""A frame of more messages comes from a busy process."""
_FULL_FRAME_MESSAGES, _FULL_FRAME_BYTES = 16, 2**20
_BUSY_TURN_S, _LONGEST_HOLD_S = 100e-6, 2e-3
_MAX_UNSENT_MESSAGES = 50_000
_MAX_UNSENT_BYTES = 2**30
_FOR_THE_CHANNEL = frozenset({Confirm, Confirmed, Close})

open_channels: dict[str, "Channel"] = {}
"""This process's open channels, by id. An actor call has no other way to find one."""
_holding: set["Channel"] = set()
"""Those with a frame that waits for more messages."""


class Address(NamedTuple):
    """Where a process listens for channels."""

    actor: str
    node: str
    socket: str | None
    """The path of its Unix socket."""
    tcp: tuple[str, int] | None = None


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

    def channel_closed(self, unsent: Container[int]) -> None:
        """`unsent` has the calls whose requests never left this process."""


def new_channel_id() -> str:
    """It is a secret: whoever has it can attach a socket to the channel."""
    return secrets.token_hex(SECRET_BYTES // 2)


class Channel:
    def __init__(
        self,
        id: str,
        peer_id: str,
        loop: asyncio.AbstractEventLoop,
        poller: BusyPoller | None = None,
    ) -> None:
        """Any thread may make a channel. `start` comes next, on the loop."""
        self.id, self.peer_id = id, peer_id
        self.loop = loop
        self.closed = self.has_socket = False
        self.is_local = False
        """Whether it has a Unix socket. Only there is a write to the kernel a delivery."""
        self.peer: Peer
        self.unsent = Frame()
        """The frame to add to. `send_soon` must follow."""
        self._poller = poller
        self._handler: MessageHandler
        self._socket: FrameSocket | None = None
        self._calling = self._closing = self._pinging = False
        self._sent_few = self._is_idle = False
        self._sent = self._received = self._silent_periods = self._missed_heartbeats = 0
        self._turn_began = self._frame_began = 0.0
        self._deliveries: deque[asyncio.Future[bool]] = deque()
        self._out_of_order: dict[int, tuple[list[Message], Sequence[Attachment]]] = {}
        open_channels[id] = self

    def start(self, handler: MessageHandler, opening: Awaitable[None] | None = None) -> None:
        """Pass messages to `handler` from now on. Nothing is sent until `opening` is done."""
        self._handler = handler
        if opening is not None:
            self._hold_frames_during(opening)
        self.loop.call_later(_PING_PERIOD_S, self._watch)

    def use_socket(self, socket: FrameSocket) -> None:
        self._socket, self.has_socket, self.is_local = socket, True, socket.is_local
        if self.closed:
            socket.close()

    # Sending.

    @property
    def congested(self) -> bool:
        unsent = self.unsent
        return len(unsent.messages) >= _MAX_UNSENT_MESSAGES or unsent.nbytes >= _MAX_UNSENT_BYTES

    def send(self, message: Message) -> None:
        self.unsent.messages.append(message)
        self.send_soon()

    def send_soon(self) -> None:
        """Send the frame after this turn of the loop, or a few more, so that others can join it.

        On a socket it leaves now if the two ends have been taking turns with single messages. It
        also does if it holds much, so that both ends work at once.
        """
        if self._is_idle:
            self.flush()
        elif self not in _holding:
            _holding.add(self)
            self._turn_began = self._frame_began = monotonic()
            self.loop.call_soon(self._flush_unless_busy)
        elif self._socket is not None:
            unsent = self.unsent
            if len(unsent.messages) >= _FULL_FRAME_MESSAGES or unsent.nbytes >= _FULL_FRAME_BYTES:
                self.flush()

    def deliver_now(self) -> bool:
        """Send now. Gives whether all of it is sure to arrive, even if this process dies."""
        self.flush()
        socket = self._socket
        if socket is None or not (self.is_local and socket.writable):
            return False
        return not (self.closed or self._calling or self.unsent.messages)

    def delivery(self) -> asyncio.Future[bool]:
        """Whether the other end has handled all that was sent so far, or the channel closed."""
        delivery: asyncio.Future[bool] = self.loop.create_future()
        if self.closed:
            delivery.set_result(False)
        else:
            self._deliveries.append(delivery)
            self.send(Confirm())
        return delivery

    def _flush_unless_busy(self) -> None:
        """Hold the frame while the loop is busy: more will come, and a frame costs both ends."""
        now = monotonic()
        if now - self._turn_began > _BUSY_TURN_S and now - self._frame_began < _LONGEST_HOLD_S:
            self._turn_began = now
            self.loop.call_soon(self._flush_unless_busy)
        else:
            _holding.discard(self)
            self.flush()

    def flush(self) -> None:
        frame, socket, self._is_idle = self.unsent, self._socket, False
        if not frame.messages or self.closed or self._calling:
            return
        if socket is not None and not socket.writable:
            return
        number, self.unsent = self._sent, Frame()
        self._sent += 1
        if socket is None or frame.needs_store:
            self._hold_frames_during(self._send_by_call(frame, number))
            return
        socket.write(frame.encode(number), cast("list[Buffer]", frame.attachments))
        self._sent_few = len(frame.messages) <= _FEW_MESSAGES
        if self._sent_few and self._poller is not None and self._poller.period_s:
            self._poller.note_frame(True)

    async def _send_by_call(self, frame: Frame, number: int) -> None:
        if frame.unpacked:
            await offload.in_thread(frame.pack_strings)
        if not await self.peer.deliver(self.peer_id, frame.encode(number), frame.attachments):
            self._close()

    def _hold_frames_during(self, work: Awaitable[None]) -> None:
        """Send nothing until a call is over, so that the messages of that time share a frame."""
        self._calling = True
        spawn(self._flush_after(work))

    async def _flush_after(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            _log_break(error)
            self._close()
        self._calling = False
        self.flush()

    # Noticing that the other end is gone.

    def _watch(self) -> None:
        """A Unix socket tells of a death by closing. A dead or cut off node closes nothing."""
        if self.closed or self.is_local:
            return
        self.loop.call_later(_PING_PERIOD_S, self._watch)
        socket = self._socket
        if socket is not None and socket.has_read:
            socket.has_read, self._silent_periods, self._missed_heartbeats = False, 0, 0
            return
        self._silent_periods += 1
        if self._missed_heartbeats >= _MOST_MISSED_HEARTBEATS:
            logger.warning("a TCP link carries nothing, though Ray reaches its other end")
            self._close()
        elif self._pinging or self._calling:  # Ray has not answered either.
            self.send_heartbeat()  # For the other node's kernel to acknowledge.
            if socket is not None and socket.unanswered_tries >= _MOST_UNANSWERED_TRIES:
                logger.warning("a TCP link is closed, since its other node does not answer")
                self._close()
        elif self._is_ping_due():
            self._pinging = True
            spawn(self._ping())

    def _is_ping_due(self) -> bool:
        if self._silent_periods % _IDLE_PERIODS == 0:
            return True
        is_awaited = self._closing or self._handler.needs_pings
        return is_awaited and (self._socket is None or self._silent_periods >= _QUIET_PERIODS)

    async def _ping(self) -> None:
        """Ray says whether the other end lives. If it does, it sends a heartbeat on the socket."""
        try:
            is_open = await self.peer.deliver(self.peer_id, None, [])
        except Exception as error:
            _log_break(error)
            is_open = False
        self._pinging = False
        self._missed_heartbeats += self.has_socket
        if not (is_open or self.is_local):
            self._close()

    def send_heartbeat(self) -> None:
        if self._socket is not None:
            self._socket.write(b"")

    # Receiving.

    def frame_received(self, frame: Buffer, attachments: Sequence[Attachment]) -> None:
        number, messages = decode_frame(frame)
        if number != self._received:
            self._out_of_order[number] = (messages, attachments)
            return
        is_few = len(messages) <= _FEW_MESSAGES
        self._is_idle = is_few and self._sent_few
        if is_few and self._poller is not None and self._poller.period_s:
            self._poller.note_frame(False)
        self._handle(messages, attachments)
        while self._received in self._out_of_order:
            self._handle(*self._out_of_order.pop(self._received))

    def _handle(self, messages: list[Message], attachments: Sequence[Attachment]) -> None:
        self._received += 1
        for message in messages:
            if self.closed:
                return
            if type(message) not in _FOR_THE_CHANNEL:
                self._handler.message_received(message, attachments)
            elif type(message) is Confirm:
                self.send(Confirmed())
            elif type(message) is Confirmed:
                self._deliveries.popleft().set_result(True)
            else:
                self._close()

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
            unsent, self.unsent, self._out_of_order = self.unsent, Frame(), {}
            while self._deliveries:
                self._deliveries.popleft().set_result(False)
            if self._socket is not None:
                self._socket.close()
            self._handler.channel_closed(unsent.calls())


def _log_break(error: Exception) -> None:
    level = logging.DEBUG if isinstance(error, ConnectionError) else logging.ERROR
    logger.log(level, "a link broke: %s", error)


def flush_channels() -> None:
    """Send the frames that are being held for more messages."""
    for channel in list(_holding):
        channel.flush()


def frame_by_call(id: str, frame: bytes | None, attachments: Sequence[Attachment]) -> bool:
    """Take a frame, or a ping, on any thread. Gives whether the channel is still open."""
    channel = open_channels.get(id)
    if channel is None:
        return False
    if frame is not None:
        channel.loop.call_soon_threadsafe(channel.frame_received, frame, attachments)
    elif channel.has_socket:
        channel.loop.call_soon_threadsafe(channel.send_heartbeat)
    return True
