"""Many streams on one channel, so that a caller reaches all of a pool's models through one.

Each stream stands in for the channel to one model's replica. So choosing, retrying and cancelling
work for a pooled model as they do for any other.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from serve_app.links.channel import MessageChannel, MessageHandler
from serve_app.links.wire import (
    Attachment,
    CloseStream,
    Draining,
    Frame,
    Message,
    OpenStream,
    SelectStream,
)

_CHANNEL_ITSELF = 0


class Stream:
    """A `MessageChannel`."""

    def __init__(self, multiplexer: "Multiplexer", number: int) -> None:
        self.handler: MessageHandler
        self.loop = multiplexer.channel.loop
        self.closed = self.closing = False
        self.when_closed: Callable[[Stream], None] = lambda stream: None
        self._multiplexer = multiplexer
        self._channel = multiplexer.channel
        self._number = number

    @property
    def congested(self) -> bool:
        return self._channel.congested

    @property
    def has_socket(self) -> bool:
        return self._channel.has_socket

    def next_frame(self) -> Frame:
        return self._multiplexer.frame_for(self._number)

    def send(self, message: Message) -> None:
        self.next_frame().messages.append(message)

    def flush_to_socket(self) -> bool:
        return self._channel.flush_to_socket()

    def delivery(self) -> asyncio.Future[bool]:
        return self._channel.delivery()

    def close(self) -> None:
        if not (self.closing or self.closed):
            self.closing = True
            self.send(CloseStream())

    def end(self, unsent: list[Message]) -> None:
        self.closed = True
        self.handler.channel_closed(unsent)
        self.when_closed(self)


class Multiplexer:
    """The `MessageHandler` of a channel, at either end. Only a caller opens streams."""

    needs_pings = True

    def __init__(
        self,
        on_retired: Callable[["Multiplexer"], None],
        accept: Callable[[Stream, bytes], MessageHandler] | None = None,
    ) -> None:
        """`on_retired` hears, at least once, that no more streams can be opened."""
        self.channel: MessageChannel
        self._on_retired = on_retired
        self._accept = accept
        self._streams: dict[int, Stream] = {}
        self._numbers = itertools.count(_CHANNEL_ITSELF + 1)
        self._sending = self._receiving = self._sending_when_frame_began = _CHANNEL_ITSELF
        self._retired = False

    def open(self, greeting: bytes, handler: MessageHandler) -> Stream:
        number = next(self._numbers)
        stream = self._streams[number] = Stream(self, number)
        stream.handler = handler
        stream.send(OpenStream(greeting))
        return stream

    def frame_for(self, number: int) -> Frame:
        frame = self.channel.next_frame()
        if not frame.messages:
            self._sending_when_frame_began = self._sending
        if number != self._sending:
            self._sending = number
            frame.messages.append(SelectStream(number))
        return frame

    def announce_draining(self) -> None:
        self.frame_for(_CHANNEL_ITSELF).messages.append(Draining())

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
        if isinstance(message, SelectStream):
            self._receiving = message.stream
        elif (stream := self._streams.get(self._receiving)) is None:
            self._received_outside_streams(message)
        elif isinstance(message, CloseStream):
            stream.close()
            self._streams.pop(self._receiving).end([])
            self._close_if_done()
        else:
            stream.handler.message_received(message, attachments)

    def _received_outside_streams(self, message: Message) -> None:
        if isinstance(message, OpenStream) and self._accept is not None:
            stream = self._streams[self._receiving] = Stream(self, self._receiving)
            stream.handler = self._accept(stream, message.greeting)
        elif isinstance(message, Draining) and self._receiving == _CHANNEL_ITSELF:
            self.retire()
            for stream in list(self._streams.values()):
                stream.handler.message_received(message, ())

    def channel_closed(self, unsent: list[Message]) -> None:
        streams, self._streams = self._streams, {}
        self._retired = True
        self._on_retired(self)
        by_stream, number = defaultdict(list), self._sending_when_frame_began
        for message in unsent:
            if isinstance(message, SelectStream):
                number = message.stream
            by_stream[number].append(message)
        for number, stream in streams.items():
            stream.end(by_stream[number])
