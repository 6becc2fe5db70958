"""Manta's processes and libraries with Manta's own work taken out: a ceiling for its design.

One process decodes and encodes, and each model.py runs in another, over a Unix socket. There is no
Ray, validation, queue policy, cancellation, retry or metric, and every tensor is FP32.
"""

import asyncio
import os
import re
import runpy
import socket
import struct
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import uvloop
from tritonclient.grpc import service_pb2

from serve_app.frontends.grpc.http2 import Http2Session
from serve_app.protocol import grpc_wire

STEPS = ("identity", "identity2", "identity3")
_SIZES = struct.Struct("<II")
_GRPC_HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
_BUFFER_BYTES = 2**25


def pack(batch):
    """A frame: two sizes, the names and shapes of each request's tensors, and their data."""
    head = msgspec.msgpack.encode([{name: x.shape for name, x in each.items()} for each in batch])
    data = [x.data.cast("B") for each in batch for x in each.values()]
    return [_SIZES.pack(len(head), sum(map(len, data))), head + bytes(-len(head) % 4), *data]


def unpack(buffer, filled):
    """The batch in a frame, or None if not all of it has come."""
    head_size, data_size = _SIZES.unpack_from(buffer)
    offset = _SIZES.size + head_size + -head_size % 4
    if filled < offset + data_size:
        return None
    batch = msgspec.msgpack.decode(buffer[_SIZES.size : _SIZES.size + head_size])
    for each in batch:
        for name, shape in each.items():
            each[name] = np.ndarray(shape, np.float32, buffer, offset)
            offset += each[name].nbytes
    return batch


# A model's process.


class BlockingLink:
    def __init__(self, sock):
        self._socket, self._buffer = sock, np.empty(_BUFFER_BYTES, np.uint8).data

    def send(self, batch):
        parts = pack(batch)
        sent = self._socket.sendmsg(parts)
        if sent < sum(map(len, parts)):  # As when the benchmark pauses this process.
            self._socket.sendall(b"".join(parts)[sent:])

    def receive(self):
        filled, batch = 0, None
        while batch is None:
            filled += self._socket.recv_into(self._buffer[filled:]) or sys.exit()
            batch = unpack(self._buffer, filled)
        return batch


class Tensor:
    def __init__(self, name, array):
        self.name, self.array = name, array

    def as_numpy(self):
        return self.array


class Message:
    def __init__(self, tensors):
        self.arrays = {each.name: each.array for each in tensors}

    def has_error(self):
        return False


def run_model(file, link, callees):
    def call(model_name, inputs, requested_output_names):
        def exec():
            callees[model_name].send([Message(inputs).arrays])
            return Message(Tensor(*each) for each in callees[model_name].receive()[0].items())

        return SimpleNamespace(exec=exec)

    sys.modules["triton_python_backend_utils"] = SimpleNamespace(
        Tensor=Tensor,
        InferenceResponse=Message,
        InferenceRequest=call,
        get_input_tensor_by_name=lambda arrays, name: Tensor(name, arrays[name]),
        get_output_tensor_by_name=lambda response, name: Tensor(name, response.arrays[name]),
    )
    model = runpy.run_path(file)["TritonPythonModel"]()
    while True:
        link.send([response.arrays for response in model.execute(link.receive())])


def start_model(folder, callees=()):
    """Gives the socket to a new process."""
    links = {name: BlockingLink(start_model(folder.with_name(name))) for name in callees}
    near, far = socket.socketpair()
    for each in (near, far):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
    if not os.fork():
        near.close()
        run_model(str(folder / "1/model.py"), BlockingLink(far), links)
    far.close()
    return near


# The process with the ports.


class Receiver(asyncio.BufferedProtocol):
    def connection_made(self, transport):
        self.transport, self.filled = transport, 0
        self.buffer = np.empty(_BUFFER_BYTES, np.uint8).data

    def get_buffer(self, sizehint):
        return self.buffer[self.filled :]


class Link(Receiver):
    """It has one batch out at a time. The requests that come meanwhile make the next."""

    def __init__(self):
        self._waiting, self._running = [], deque()

    def submit(self, arrays, respond):
        self._waiting.append((arrays, respond))
        if not self._running:
            self._send()

    def _send(self):
        batch, self._waiting = self._waiting, []
        self._running.extend(respond for _, respond in batch)
        self.transport.writelines(pack([arrays for arrays, _ in batch]))

    def buffer_updated(self, nbytes):
        self.filled += nbytes
        if (batch := unpack(self.buffer, self.filled)) is not None:
            self.filled, running, self._running = 0, self._running, deque()
            if self._waiting:
                self._send()
            for respond, arrays in zip(running, batch, strict=True):
                respond(arrays)


def through(links, arrays, respond):
    """Send a request through one model, or through each step of an ensemble."""
    if len(links) == 1:
        links[0].submit(arrays, respond)
    else:
        links[0].submit(arrays, lambda out: through(links[1:], {"X": out["Y"]}, respond))


class Http(Receiver):
    def __init__(self, links):
        self._links, self._end = links, 0

    def buffer_updated(self, nbytes):
        self.filled += nbytes
        if not self._end:
            head = bytes(self.buffer[: min(self.filled, 512)]).partition(b"\r\n\r\n")[0]
            lengths = dict(re.findall(rb"\n(\S*)Content-Length: (\d+)", head))
            self._start, self._split = len(head) + 4, int(lengths.get(b"Inference-Header-", 0))
            self._end = self._start + int(lengths.get(b"", 0))
        if self.filled >= self._end:
            body, self.filled, self._end = self.buffer[self._start : self._end], 0, 0
            if body:
                through(self._links, self._decode(body), self._respond)
            else:
                self._write(b"", [])

    def _decode(self, body):
        inputs = msgspec.json.decode(body[: self._split or None])["inputs"]
        if self._split:
            return {"X": np.frombuffer(body[self._split :], np.float32)}
        return {x["name"]: np.array(x["data"], np.float32).reshape(x["shape"]) for x in inputs}

    def _respond(self, arrays):
        outputs = [{"name": n, "datatype": "FP32", "shape": x.shape} for n, x in arrays.items()]
        for output, x in zip(outputs, arrays.values(), strict=True):
            if self._split:
                output["parameters"] = {"binary_data_size": x.nbytes}
            else:
                output["data"] = x.ravel().tolist()
        text = msgspec.json.encode({"outputs": outputs})
        if self._split:
            split = b"Inference-Header-Content-Length: %d\r\n" % len(text)
            self._write(split, [text, arrays["Y"].data.cast("B")])
        else:
            self._write(b"", [text])

    def _write(self, headers, parts):
        head = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n" % (headers, sum(map(len, parts)))
        if not self.transport.is_closing():
            self.transport.writelines([head, *parts])


class Grpc(Receiver):
    def __init__(self, links):
        self._links, self._session, self._bodies = links, Http2Session(2**14), {}
        self._flush_pending = False

    def get_buffer(self, sizehint):
        return self.buffer[: 2**18]

    def buffer_updated(self, nbytes):
        self._session.receive(self.buffer[:nbytes])
        self._session.report_events(self)
        if self._session.has_output:
            self._flush()

    def stream_data(self, stream, data, ended):
        self._bodies.setdefault(stream, []).append(data)
        if ended:
            data, raw = memoryview(b"".join(self._bodies.pop(stream)))[5:], None
            if len(data) > 2**16:
                data, raw = grpc_wire.without_raw_inputs(data)
            message = service_pb2.ModelInferRequest.FromString(data)
            given = zip(message.inputs, raw or message.raw_input_contents, strict=True)
            arrays = {x.name: np.ndarray(x.shape[:], np.float32, each) for x, each in given}
            through(self._links, arrays, lambda outputs: self._respond(stream, outputs))

    def _respond(self, stream, arrays):
        reply, parts = service_pb2.ModelInferResponse(), []
        for name, x in arrays.items():
            reply.outputs.add(name=name, datatype="FP32", shape=x.shape)
            parts += grpc_wire.field_start(grpc_wire.RAW_OUTPUT, x.nbytes), x.data.cast("B")
        parts.append(reply.SerializeToString())
        data = b"".join([struct.pack(">BI", 0, sum(map(len, parts))), *parts])
        self._session.send(stream, _GRPC_HEADERS, data, [(b"grpc-status", b"0")])
        if not self._flush_pending:
            self._flush_pending = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self):
        self._flush_pending = False
        if not self.transport.is_closing():
            self.transport.write(self._session.bytes_to_send())

    def _ignore(self, *_):
        pass

    stream_opened = stream_closed = session_ended = _ignore
    ping_received = ping_answered = settings_received = _ignore


async def serve(sockets, http_port, grpc_port):
    loop = asyncio.get_running_loop()
    links = [(await loop.create_unix_connection(Link, sock=each))[1] for each in sockets]
    grpc = await loop.create_server(lambda: Grpc(links), "127.0.0.1", grpc_port)
    http = await loop.create_server(lambda: Http(links), "127.0.0.1", http_port)
    await asyncio.gather(grpc.serve_forever(), http.serve_forever())


def main(models, http_port, grpc_port):
    if (models / "ensemble").exists():
        sockets = [start_model(models / name) for name in STEPS]
    elif (models / "chain").exists():
        sockets = [start_model(models / "chain", STEPS)]
    else:
        sockets = [start_model(next(models.iterdir()))]
    uvloop.run(serve(sockets, http_port, grpc_port))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
