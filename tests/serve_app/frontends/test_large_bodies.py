"""A large message is decoded and encoded on the codec thread, while others are served."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from serve_app.core import offload
from serve_app.core.tensors import Stored, read_all, to_buffer
from serve_app.protocol import large_json
from tests.support.client import PROTOCOLS, background, given, until
from tests.support.repository import io

COUNT = 300_000
ONES = [1] * COUNT
STRINGS = np.full(offload.MANY_VALUES + 1, b"ab", object)


@contextlib.contextmanager
def codec_thread_held():
    """Gives a function that waits until some work is queued for that thread."""
    started, released = threading.Event(), threading.Event()
    offload._thread.submit(lambda: (started.set(), released.wait()))
    started.wait()
    try:
        yield lambda: until(offload._thread._work_queue.qsize, 30)
    finally:
        released.set()


@pytest.fixture
def client(repo, serve):
    repo.each("same", io(dims=[-1]))
    repo.each("texts", io("BYTES", [-1]))
    repo.each("ones", io(out_dims=[-1]), "reply(Y=np.ones(get(r).item(), np.int32))")
    return serve(model_control_mode="explicit", load_model=["*"])


def values(reply):
    return reply[1]["outputs"][0]["data"]


def ones(client, count, **more):
    return values(client.post("ones", given("X", "INT32", [1], [count]), **more))


CLASSES = [{"name": "Y", "parameters": {"classification": 1}}]
CALLS = {
    "request": lambda c: values(c.post("same", given("X", "INT32", [COUNT], ONES))) == ONES,
    "reply": lambda c: ones(c, COUNT) == ONES,
    "junk": lambda c: ones(c, 1, junk=ONES) == [1],
    "classes": lambda c: ones(c, COUNT, outputs=CLASSES) == ["1:0"],
    "generate": lambda c: c.call("/v2/models/same/generate", {"X": ONES})[1]["Y"] == ONES,
    "events": lambda c: (
        c.raw("/v2/models/ones/generate_stream", {"X": COUNT})[1].count(b",1") == COUNT - 1
    ),
    "http strings": lambda c: (c.infer("texts", {"X": STRINGS}, "http")["Y"] == STRINGS).all(),
    "grpc strings": lambda c: (c.infer("texts", {"X": STRINGS}, "grpc")["Y"] == STRINGS).all(),
    "index": lambda c: c.call("/v2/repository/index", {"junk": ONES})[0] == 200,
}


@pytest.mark.parametrize("call", CALLS)
def test_others_are_served_meanwhile(client, call):
    with codec_thread_held() as wait_for_work:
        answer = background(CALLS[call], client)
        wait_for_work()
        for protocol in PROTOCOLS:
            assert client.infer("same", {"X": np.int32([7])}, protocol)["Y"] == 7
        assert not answer.done()
    assert answer.result()


def test_many_strings_from_the_store_are_unpacked_on_the_codec_thread():
    data = Future()
    data.set_result(np.frombuffer(to_buffer(STRINGS), np.uint8))
    stored = Stored(STRINGS.dtype, STRINGS.shape, 0, SimpleNamespace(future=lambda: data))
    with codec_thread_held() as wait_for_work:
        arrays = background(asyncio.run, read_all({"Y": stored}))
        wait_for_work()
    assert (arrays.result()["Y"] == STRINGS).all()


def http_request(id, data, more=b""):
    body = json.dumps({"id": id, "inputs": [given("X", "INT32", [len(data)], data)]}).encode()
    head = b"POST /v2/models/same/infer HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n"
    return head % (more, len(body)) + body


def test_a_connection_keeps_its_order(client):
    with client.socket() as connection:
        last = http_request("second", [1], b"Connection: close\r\n")
        connection.sendall(http_request("first", ONES) + last)
        with connection.makefile("rb") as file:
            answers = file.read()
    assert answers.index(b"first") < answers.index(b"second")


def test_a_stream_keeps_its_order(client):
    sizes = [COUNT, 1, COUNT + 1, 2]
    messages = [service_pb2.ModelInferRequest(model_name="same") for _ in sizes]
    for message, size in zip(messages, sizes, strict=True):
        contents = {"int_contents": [300] * size}
        message.inputs.add(name="X", datatype="INT32", shape=[size], contents=contents)
    with client.triton("grpc") as triton:
        replies = triton._client_stub.ModelStreamInfer(iter(messages))
        assert [reply.infer_response.outputs[0].shape[0] for reply in replies] == sizes


def test_decoding_stops_when_the_client_leaves(client, monkeypatch):
    began, stopped = threading.Event(), threading.Event()

    def endless(*_):
        began.set()
        try:
            until(offload.stop_if_abandoned, 30)
        except asyncio.CancelledError:
            stopped.set()
            raise

    monkeypatch.setattr(large_json, "parse", endless)
    with client.socket() as connection:
        connection.sendall(http_request("left", ONES))
        assert began.wait(30)
    assert stopped.wait(30)


def test_a_model_that_is_reloaded_meanwhile_gets_the_request(client, repo):
    with codec_thread_held() as wait_for_work:
        answer = background(client.post, "same", given("X", "INT32", [COUNT], ONES))
        wait_for_work()
        repo.each("same", io(dims=[-1]), "reply(Y=np.int32([2]))")
        client.load("same", "http")
    assert values(answer.result()) == [2]
