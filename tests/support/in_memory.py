"""Models and connections that need no files, threads or sockets."""

import asyncio
import itertools
import time
from types import SimpleNamespace

from google.protobuf import text_format

from serve_app.config.model_config import ModelConfig, apply_defaults
from serve_app.config.settings import Settings
from serve_app.core.model_id import ModelId
from serve_app.frontends import port as ports
from serve_app.frontends.grpc.call import Method
from serve_app.frontends.grpc.connection import GrpcConnection
from serve_app.frontends.grpc.keepalive import KeepalivePolicy
from serve_app.frontends.http.server import HttpServer
from serve_app.frontends.ports import Endpoint
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.telemetry.recorder import Recorder

_SETTINGS = Settings(model_repository=["models"], http_max_input_size=100_000)
_PLANE = DataPlane(_SETTINGS, None, None, Recorder())


def config_of(text, name="m"):
    config = text_format.Parse(text, ModelConfig(name=name))
    apply_defaults(config)
    return config


def model_of(config, servable=None):
    return ServedModel(
        _PLANE, ModelId(config.name), 1, config, {}, servable or SimpleNamespace(submit=None)
    )


class _Transport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.written, self.closed, self.paused = b"", False, False

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    write_eof = abort = close


class Port:
    """An HTTP server that notes each request. Use it on an event loop."""

    def __init__(self):
        self._server = HttpServer(_SETTINGS, Endpoint("HTTP", "", 0, False), self._handle)
        self._requests, self._unanswered, self._soon = [], [], []

    def _handle(self, exchange):
        headers = dict(exchange.headers)
        self._requests.append((exchange.method, exchange.target, headers, bytes(exchange.body)))
        self._unanswered.append(exchange)

    def send(self, chunks, slow=False):
        """Over a new connection. Gives the requests that it made, and the statuses it got.

        A `slow` server answers only when it has stopped reading.
        """
        self._requests = []
        connection, transport = self._server._accept(), _Transport()
        connection._loop = SimpleNamespace(call_soon=self._soon.append, call_later=lambda *_: None)
        connection.connection_made(transport)
        for chunk in chunks:
            while chunk and not transport.closed:
                buffer = connection.get_buffer(-1)
                size = min(len(buffer), len(chunk))
                buffer[:size], chunk = chunk[:size], chunk[size:]
                connection.buffer_updated(size)
                if transport.paused or not slow:
                    self._answer()
        self._answer()
        connection.connection_lost(None)
        statuses = [int(answer[:3]) for answer in transport.written.split(b"HTTP/1.1 ")[1:]]
        return self._requests, [status for status in statuses if status != 100]

    def _answer(self):
        while self._unanswered:
            self._unanswered.pop().respond(200)
            while self._soon:
                self._soon.pop()()


async def send_to_grpc_connection(data, step):
    """Its methods echo. No callback may raise, and no byte may stay counted once it has closed."""

    def find_method(call, path):
        call.all_headers()
        if path == b"/unary":
            return Method(lambda call, message: call.respond([message]))
        echo = SimpleNamespace(message_received=lambda x: call.send([x]), input_ended=call.finish)
        return Method(on_open=lambda call: echo)

    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
    settings = _SETTINGS.model_copy(update={"grpc_infer_response_compression_level": "low"})
    port = ports.Port(settings, 2**20, step)
    connection = GrpcConnection(port, KeepalivePolicy.of(settings), find_method, set())
    connection.connection_made(_Transport())
    for chunk in cut(data, range(step, len(data), step)):
        connection.get_buffer(-1)[: len(chunk)] = chunk
        connection.buffer_updated(len(chunk))
        await asyncio.sleep(0)
    for later_s in (0, 100):
        connection.check_timeouts(time.monotonic() + later_s)
    connection.drain()
    await asyncio.sleep(0)
    connection.connection_lost(None)
    await asyncio.sleep(0)
    assert not faults and port.in_flight == 0


def cut(data, places):
    return [data[a:b] for a, b in itertools.pairwise([0, *sorted(places), len(data)])]
