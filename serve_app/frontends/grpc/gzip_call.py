"""A call whose responses are compressed."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from serve_app.core.tasks import spawn
from serve_app.core.tensors import Buffer
from serve_app.frontends.grpc.call import RESPONSE_HEADERS, Call
from serve_app.protocol import compression
from serve_app.protocol.grpc_framing import Header


class GzipCall(Call):
    """A large message is compressed on a thread, and what follows it waits its turn."""

    _response_headers = (*RESPONSE_HEADERS, (b"grpc-encoding", b"gzip"))
    _compressing: asyncio.Task[None] | None = None
    _is_closed = False

    def _write(
        self, message: Sequence[Buffer], trailers: Sequence[Header] | None, compressed: bool = False
    ) -> None:
        write = partial(super()._write, trailers=trailers, compressed=True)

        async def compress_and_write(before: asyncio.Task[None] | None) -> None:
            if before is not None:
                await before
            parts = await asyncio.to_thread(compression.compress, b"gzip", message)
            if not self._is_closed:
                write(parts)

        if self._is_busy or sum(map(len, message)) >= compression.INLINE_BYTES:
            self._compressing = spawn(compress_and_write(self._compressing))
        else:
            write(compression.compress(b"gzip", message))

    @property
    def _is_busy(self) -> bool:
        return self._compressing is not None and not self._compressing.done()

    def _after_compressing(self, action: Callable[[], None]) -> None:
        def unless_closed(_: object = None) -> None:
            if not self._is_closed:
                action()

        if self._compressing is not None and self._is_busy:
            self._compressing.add_done_callback(unless_closed)
        else:
            unless_closed()

    def _write_status(self, trailers: Sequence[Header]) -> None:
        self._after_compressing(partial(super()._write_status, trailers))

    @property
    def is_behind(self) -> bool:
        return self._is_busy or super().is_behind

    def when_sent(self, callback: Callable[[], None]) -> None:
        wait = super().when_sent

        def wait_and_flush() -> None:
            wait(callback)
            self._connection.flush_soon()

        self._after_compressing(wait_and_flush)

    def check_stall(self, now: float, timeout_s: float) -> None:
        if not self._is_busy:
            super().check_stall(now, timeout_s)

    def closed(self) -> None:
        self._is_closed = True
        super().closed()
