"""The channel between a caller and a replica carries a stream for each model that is in use.

Choosing a replica, retrying and cancelling happen on each stream apart.
"""

import asyncio
import itertools
from collections.abc import Callable, Container, Sequence
from functools import partial

from serve_app.links.channel import Channel, MessageHandler
from serve_app.links.wire import (
    Attachment,
    CloseStream,
    Draining,
    Frame,
    Message,
    OpenStream,
    Ping,
    SelectStream,
    Silence,
)

_CHANNEL_ITSELF = 0
_SILENT_S = 0.5
"""A process that sends nothing for this long after a ping is silent, for all of its models."""


class Stream:
    """One model's share of a channel."""

    def __init__(self, multiplexer: "Multiplexer", number: int) -> None:
        self.handler: MessageHandler
        self.channel = multiplexer.channel
        self.closed = self.closing = False
        self.when_closed: Callable[[Stream], None] = lambda stream: None
        self.frame: Callable[[], Frame] = partial(multiplexer.frame_for, number)
        """The frame to add to. The channel's `send_soon` must follow."""
        self._multiplexer = multiplexer

    def send(self, message: Message) -> None:
        self.frame().messages.append(message)
        self.channel.send_soon()
        if type(message) is Ping:
            self._multiplexer.await_sign_of_life()

    def close(self) -> None:
        if not (self.closing or self.closed):
            self.closing = True
            self.send(CloseStream())

    def end(self, unsent: Container[int]) -> None:
        self.closed = True
        self.handler.channel_closed(unsent)
        self.when_closed(self)


class Multiplexer:
    """The `MessageHandler` of a channel, at either end. Only a caller opens streams."""

    def __init__(
        self,
        on_retired: Callable[["Multiplexer"], None],
        accept: Callable[[Stream, bytes], MessageHandler] | None = None,
    ) -> None:
        """`on_retired` hears, at least once, that no more streams can be opened."""
        self.channel: Channel
        self._on_retired = on_retired
        self._accept = accept
        self._streams: dict[int, Stream] = {}
        self._numbers = itertools.count(_CHANNEL_ITSELF + 1)
        self._sending = self._receiving = _CHANNEL_ITSELF
        self._retired = self._draining = self._is_silent = False
        self._silence_timer: asyncio.TimerHandle | None = None

    @property
    def needs_pings(self) -> bool:
        streams = self._streams.values()
        return self._draining or any(each.closing or each.handler.needs_pings for each in streams)

    def open(self, greeting: bytes, handler: MessageHandler) -> Stream:
        number = next(self._numbers)
        stream = self._streams[number] = Stream(self, number)
        stream.handler = handler
        stream.send(OpenStream(greeting))
        if self._is_silent:
            handler.message_received(Silence(True), ())
        return stream

    def frame_for(self, number: int) -> Frame:
        frame = self.channel.unsent
        if number != self._sending:
            self._sending = number
            frame.messages.append(SelectStream(number))
        return frame

    def await_sign_of_life(self) -> None:
        if self._silence_timer is None:
            self._silence_timer = self.channel.loop.call_later(_SILENT_S, self._set_silent, True)

    def _set_silent(self, is_silent: bool) -> None:
        if is_silent != self._is_silent:
            self._is_silent = is_silent
            self._tell_streams(Silence(is_silent))

    def _tell_streams(self, message: Message) -> None:
        for stream in list(self._streams.values()):
            stream.handler.message_received(message, ())

    def announce_draining(self) -> None:
        self._draining = True
        self.frame_for(_CHANNEL_ITSELF).messages.append(Draining())
        self.channel.send_soon()

    def retire(self) -> None:
        """Open no more streams, and close the channel after the last of them."""
        if not self._retired:
            self._retired = True
            self._on_retired(self)
            self._close_if_done()

    def _close_if_done(self) -> None:
        if self._retired and not self._streams:
            self.channel.close()

    def message_received(self, message: Message, attachments: Sequence[Attachment]) -> None:
        if self._silence_timer is not None:
            self._silence_timer.cancel()
            self._silence_timer = None
            self._set_silent(False)
        if type(message) is SelectStream:
            self._receiving = message.stream
        elif (stream := self._streams.get(self._receiving)) is None:
            self._received_outside_streams(message)
        elif type(message) is CloseStream:
            stream.close()
            self._streams.pop(self._receiving).end(())
            self._close_if_done()
        else:
            stream.handler.message_received(message, attachments)

    def _received_outside_streams(self, message: Message) -> None:
        if isinstance(message, OpenStream) and self._accept is not None:
            stream = self._streams[self._receiving] = Stream(self, self._receiving)
            stream.handler = self._accept(stream, message.greeting)
        elif isinstance(message, Draining) and self._receiving == _CHANNEL_ITSELF:
            self.retire()
            self._tell_streams(message)

    def channel_closed(self, unsent: Container[int]) -> None:
        streams, self._streams = self._streams, {}
        self._retired = True
        self._on_retired(self)
        for stream in streams.values():
            stream.end(unsent)
