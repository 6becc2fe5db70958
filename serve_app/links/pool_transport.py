"""A caller's way to replicas: one channel to each, and on it a stream for each model."""

from collections.abc import Collection

from serve_app.core.tasks import Notifier
from serve_app.links.channel import Address, MessageHandler, Transport
from serve_app.links.multiplexer import Multiplexer, Stream


class PoolChannels:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._multiplexers: dict[Address, Multiplexer] = {}

    def __len__(self) -> int:
        return len(self._multiplexers)

    def to(self, address: Address) -> Multiplexer:
        def forget(retired: Multiplexer) -> None:
            if self._multiplexers.get(address) is retired:
                del self._multiplexers[address]

        if address not in self._multiplexers:
            multiplexer = self._multiplexers[address] = Multiplexer(forget)
            multiplexer.channel = self.transport.dial(address, multiplexer)
        return self._multiplexers[address]

    def retire(self, addresses: Collection[Address]) -> None:
        for address in addresses:
            if address in self._multiplexers:
                self._multiplexers[address].retire()


class StreamTransport:
    """The way to one model or ensemble of a pool, which `greeting` names to the replica."""

    def __init__(self, channels: PoolChannels, greeting: bytes) -> None:
        self.node = channels.transport.node
        self._channels = channels
        self._greeting = greeting
        self._open = 0
        self._changed = Notifier()

    def dial(self, address: Address, handler: MessageHandler) -> Stream:
        stream = self._channels.to(address).open(self._greeting, handler)
        stream.when_closed = self._stream_closed
        self._open += 1
        return stream

    def _stream_closed(self, stream: Stream) -> None:
        self._open -= 1
        self._changed.notify()

    async def closed(self) -> None:
        await self._changed.wait_until(lambda: not self._open)
