"""The gRPC port."""

import asyncio
from typing import Any

import grpc

from serve_app.config.settings import Settings
from serve_app.config.tls import Tls
from serve_app.frontends.grpc.api import GrpcApi
from serve_app.frontends.ports import join_address

_INT32_MAX = 2**31 - 1
_CALLS_ON_A_CONNECTION = 20_000
_STREAMS_SHARE = 0.75
_OPTIONS = {
    "grpc_keepalive_time": "grpc.keepalive_time_ms",
    "grpc_keepalive_timeout": "grpc.keepalive_timeout_ms",
    "grpc_keepalive_permit_without_calls": "grpc.keepalive_permit_without_calls",
    "grpc_http2_max_pings_without_data": "grpc.http2.max_pings_without_data",
    "grpc_http2_min_recv_ping_interval_without_data": (
        "grpc.http2.min_ping_interval_without_data_ms"
    ),
    "grpc_http2_max_ping_strikes": "grpc.http2.max_ping_strikes",
    "grpc_max_connection_age": "grpc.max_connection_age_ms",
    "grpc_max_connection_age_grace": "grpc.max_connection_age_grace_ms",
}


def _options(settings: Settings) -> list[tuple[str, int]]:
    given = {option: getattr(settings, name) for name, option in _OPTIONS.items()}
    return [
        ("grpc.max_receive_message_length", settings.grpc_max_input_size),
        ("grpc.max_allowed_incoming_connections", settings.max_connections),
        ("grpc.max_connection_idle_ms", round(1000 * settings.idle_timeout_secs)),
        ("grpc.max_concurrent_streams", _CALLS_ON_A_CONNECTION),
        ("grpc.max_send_message_length", _INT32_MAX),
        ("grpc.so_reuseport", 1),
        # By default gRPC cancels calls once 1,000 wait for the event loop. Models' queues shed
        # load, with a status that says so.
        ("grpc.server.max_pending_requests", 20_000),
        ("grpc.server.max_pending_requests_hard_limit", 30_000),
        *((option, int(value)) for option, value in given.items() if value is not None),
    ]


def _credentials(tls: Tls) -> Any:
    pair = tls.read("server-key", tls.key), tls.read("server-cert", tls.cert)
    root = tls.read("root-cert", tls.clients_root) if tls.clients_root else None
    return grpc.ssl_server_credentials([pair], root, require_client_auth=root is not None)


class GrpcServer:
    def __init__(self, settings: Settings, api: GrpcApi) -> None:
        self._settings = settings
        self._api = api
        self._server: Any

    async def start(self) -> None:
        settings = self._settings
        compress = settings.grpc_infer_response_compression_level != "none"
        compression = grpc.Compression.Gzip if compress else None
        self._server = grpc.aio.server(options=_options(settings), compression=compression)
        self._server.add_generic_rpc_handlers([self._api.handler()])
        address = join_address(settings.grpc_address, settings.grpc_port)
        if tls := settings.tls("grpc"):
            self._server.add_secure_port(address, _credentials(tls))
        else:
            self._server.add_insecure_port(address)
        await self._server.start()

    async def stop(self, grace_s: float, has_sibling: bool) -> None:
        """Accept no more, and give the calls in flight `grace_s` to finish.

        With a sibling on the port, nothing waits for this one, so streams get most of that time.
        """
        async with self._api.quiescer.quiet():
            stopped = asyncio.create_task(self._server.stop(grace_s))
        await asyncio.wait([stopped], timeout=grace_s * _STREAMS_SHARE if has_sibling else 0)
        self._api.end_streams()
        await stopped
