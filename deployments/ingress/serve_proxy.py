"""HTTP that comes through Serve's own proxy, answered by the same routes as the ingress's port."""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from serve_app.config.settings import Settings
from serve_app.core.tasks import on_loop
from serve_app.core.tensors import Buffer
from serve_app.frontends.http.api import HttpApi
from serve_app.frontends.http.exchange import Exchange, Sent

_OFF = "Manta answers through Serve's proxy only if the setting serve_proxy is true"


class ProxiedResponse(Response):
    """An ASGI response for Serve, and the `Responder` of the exchange that it makes."""

    def __init__(self, loop: asyncio.AbstractEventLoop, api: HttpApi, settings: Settings) -> None:
        """`loop` is the one that `api` runs on."""
        super().__init__()
        self._loop = loop
        self._api = api
        self._settings = settings
        self._unsent: asyncio.Queue[Message] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        serves_loop = asyncio.get_running_loop()

        async def receive_from_serve() -> Message:
            return await on_loop(serves_loop, receive())

        async def send_to_serve(message: Message) -> None:
            await on_loop(serves_loop, send(message))

        await on_loop(self._loop, self._answer(scope, receive_from_serve, send_to_serve))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The proxy decodes neither, but a route prefix with escapes may be spelled in any way.
        depth = scope.get("root_path", "").rstrip("/").count("/")
        target = b"/" + b"".join(scope["raw_path"].split(b"/", depth + 1)[depth + 1 :])
        exchange = Exchange(self, scope["method"].encode(), target, dict(scope["headers"]))
        try:
            if not (self._settings.serve_proxy and self._settings.allow_http):
                exchange.fail(404, _OFF)
            elif await self._read_body(exchange, receive):
                self._api.handle(exchange)
            while True:
                await send(message := await self._unsent.get())
                self._unsent.task_done()
                if message["type"] == "http.response.body" and not message["more_body"]:
                    return
        finally:
            exchange.abort()  # Serve cancels this task when the client leaves.

    async def _read_body(self, exchange: Exchange, receive: Receive) -> bool:
        body, limit = bytearray(), self._settings.http_max_input_size
        while len(body) <= limit:
            message = await receive()
            if message["type"] != "http.request":
                raise asyncio.CancelledError
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                exchange.body = body
                return True
        exchange.fail(400, f"the body exceeds the limit of {limit} bytes (http_max_input_size)")
        return False

    def respond(
        self, exchange: Exchange, status: int, parts: Sequence[Buffer], headers: bytes
    ) -> None:
        body = b"" if exchange.sent else b"".join(parts)
        self.start_stream(exchange, status, b"%bContent-Length: %d\r\n" % (headers, len(body)))
        self._write(body, more=False)

    def start_stream(self, exchange: Exchange, status: int, headers: bytes) -> None:
        if not exchange.sent:
            exchange.sent = Sent.HEAD
            lines = (line.partition(b": ") for line in headers.splitlines())
            pairs = [(name.lower(), value) for name, _, value in lines]
            start = {"type": "http.response.start", "status": status, "headers": pairs}
            self._unsent.put_nowait(start)

    async def stream(self, exchange: Exchange, data: bytes) -> None:
        self._write(data, more=True)
        await self._unsent.join()

    def end_stream(self, exchange: Exchange) -> None:
        exchange.on_abort = None
        self._write(b"", more=False)

    def _write(self, body: bytes, more: bool) -> None:
        self._unsent.put_nowait({"type": "http.response.body", "body": body, "more_body": more})
