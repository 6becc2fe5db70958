"""The HTTP port: accepting connections, and draining them."""

import asyncio
import time

from serve_app.data_plane import DataPlane
from serve_app.frontends.http_api import HttpApi
from serve_app.frontends.http_connection import HttpConnection

_READ_BYTES = 64 * 1024
_BACKLOG = 4096


class HttpServer:
    def __init__(self, plane: DataPlane) -> None:
        self._settings = plane.settings
        self._api = HttpApi(plane)
        self._connections: set[HttpConnection] = set()
        # Shared, since each read is parsed before the next begins.
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._listener: asyncio.Server

    async def start(self) -> None:
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept,
            self._settings.http_address.strip("[]"),
            self._settings.http_port,
            reuse_port=True,
            backlog=_BACKLOG,
        )

    def _accept(self) -> HttpConnection:
        limit = self._settings.http_max_input_size
        return HttpConnection(self._api.handle, limit, self._scratch, self._connections)

    async def stop(self, grace_s: float) -> None:
        """Accept no more, and give the requests in flight `grace_s` to finish."""
        self._listener.close()
        deadline = time.monotonic() + grace_s
        while self._connections and time.monotonic() < deadline:
            for connection in list(self._connections):
                connection.close_when_idle()
            await asyncio.sleep(0.02)
        for connection in list(self._connections):
            connection.abort()
