"""A reader that is behind slows its own request, and not others on the model's event loop."""

import asyncio

import numpy as np
import pytest

from serve_app.core.messages import Request, Response
from serve_app.scheduling import response_stream
from serve_app.scheduling.response_stream import ResponseStream
from tests.support.client import background, until
from tests.support.local import run
from tests.support.pipelines import DECOUPLED
from tests.support.repository import io

MIB = Response({"Y": np.zeros(2**20, np.uint8)}, final=False)


def send_many(count, on_loop, has_others):
    delivered = []
    stream = ResponseStream(Request({}), delivered.append, lambda: False, lambda: has_others)

    def send():
        for _ in range(count):
            stream.send(MIB)

    async def send_on_loop():
        send()

    sent = background(lambda: asyncio.run(send_on_loop()) if on_loop else send())
    return stream, delivered, sent


@pytest.mark.parametrize(
    ("on_loop", "has_others", "window"), [(False, False, 4), (True, False, 4), (True, True, 64)]
)
def test_a_reader_that_goes_on_gets_everything(monkeypatch, on_loop, has_others, window):
    monkeypatch.setattr(response_stream, "SHARED_STALL_S", 60)
    stream, delivered, sent = send_many(window + 3, on_loop, has_others)
    until(lambda: stream.waited_s)
    assert len(delivered) == window
    for _ in range(3):
        stream.acknowledge()
    sent.result()
    assert delivered == [MIB] * (window + 3)


def test_a_client_that_stops_reading_does_not_freeze_an_async_model(repo, serve):
    body = """
        async def execute(self, requests):
            sender = requests[0].get_response_sender()
            for _ in range(get(requests[0]).item()):
                sender.send(reply(Y=np.zeros(2**18, np.int32)))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    repo.python("m", io(out_dims=[-1]) + DECOUPLED, body)
    model = serve().server.plane.find("m", "")
    unread, other = [], []

    async def submit(count, responses):
        model.submit(Request({"X": np.int32([count])}), responses.append)

    run(submit(100, unread))
    until(lambda: len(unread) == 4)
    run(submit(1, other))
    until(lambda: len(other) == 2, 30)
    assert len(unread) == 65 and "64 MiB of responses were not read" in str(unread[-1].error)
