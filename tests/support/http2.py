"""A gRPC client that sends HTTP/2 frames one by one, for what a well-behaved client never does."""

import socket
import struct
import zlib
from collections import defaultdict
from urllib.parse import unquote

import ngh2
import numpy as np
from ngh2 import events
from tritonclient.grpc import service_pb2

INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


def framed(message, flag=0):
    return struct.pack(">BI", flag, len(message)) + message


def infer_request(model, values):
    x = np.int32(values)
    given = {"name": "X", "datatype": "INT32", "shape": x.shape}
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[given])
    request.raw_input_contents.append(x.tobytes())
    return request.SerializeToString()


def request_headers(path=INFER, **more):
    headers = {":method": "POST", ":scheme": "http", ":authority": "manta", ":path": path}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    headers |= {name.replace("_", "-"): value for name, value in more.items()}
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def recorded_calls():
    """What a client sends for a unary call, a stream, a compressed call, a reset and a ping."""
    session = ngh2.Connection(ngh2.Role.CLIENT)
    session.initiate_connection()
    calls = [
        (request_headers("/unary", grpc_timeout="9S"), framed(b"one"), True),
        (request_headers("/stream", key_bin="AA"), framed(b"a") + framed(b""), True),
        (request_headers("/unary", grpc_encoding="deflate"), framed(zlib.compress(b"z"), 1), False),
        (request_headers("/stream", grpc_accept_encoding="gzip"), framed(b"b") + b"\0", False),
    ]
    for headers, data, ends in calls:
        stream = session.send_request(headers)
        session.send_data(stream, data, end_stream=ends)
    sent = session.data_to_send()
    session.reset_stream(stream)
    session.ping()
    return sent + session.data_to_send()


class RawGrpcClient:
    def __init__(self, client, reads=True):
        """Unless it `reads`, it never opens the flow-control window beyond the first 64 KiB."""
        self.socket = socket.create_connection((client.host, client.grpc_port), timeout=60)
        config = ngh2.Configuration(auto_window_update=reads, peer_max_concurrent_streams=2**20)
        self.session = ngh2.Connection(ngh2.Role.CLIENT, config)
        self.session.initiate_connection()
        self.events = []
        self.headers, self.bodies = defaultdict(dict), defaultdict(bytearray)
        self.closed_streams = {}
        """Each with its error code."""
        self.is_closed = False
        self.wait(lambda: self.seen(events.SettingsAcknowledged))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, path=INFER, **headers):
        return self.session.send_request(request_headers(path, **headers))

    def send(self, stream, data, end=False):
        """Returns once all is sent, or the stream or the connection has closed."""
        self.session.send_data(stream, data, end_stream=end)
        self.wait(lambda: self.is_closed or not self.session.queued_body_size(stream))

    def call(self, data, path=INFER, **headers):
        stream = self.open(path, **headers)
        self.send(stream, data, end=True)
        return self.status(stream)

    def status(self, stream):
        self.wait(lambda: stream in self.closed_streams)
        headers = self.headers[stream]
        return int(headers[b"grpc-status"]), unquote(headers.get(b"grpc-message", b""))

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def flush(self):
        if data := self.session.data_to_send():
            self.socket.sendall(data)

    def wait(self, condition):
        self.flush()
        while not condition():
            assert not self.is_closed, "the server closed the connection"
            self.read()
            self.flush()

    def read(self):
        """Read once, and answer nothing yet."""
        data = self.socket.recv(2**20)
        self.is_closed = not data
        if self.seen(events.ConnectionClosed):
            return
        self.session.receive_data(data)
        for event in self.session.events():
            if isinstance(event, events.DataReceived):
                self.bodies[event.stream_id] += event.data
            elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                self.headers[event.stream_id] |= dict(event.headers)
            elif isinstance(event, events.StreamClosed):
                self.closed_streams[event.stream_id] = event.error_code
            else:
                self.events.append(event)
