"""gRPC below its methods: framing, deadlines, compression, limits, pings and closing."""

import asyncio
import gzip
import json
import shutil
import socket
import subprocess
import time
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc.aio as triton_aio
from ngh2 import events
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from serve_app.frontends.grpc.server import GrpcServer
from serve_app.protocol.grpc_framing import Status
from tests.support import pipelines
from tests.support.client import Gate, background, inputs, until
from tests.support.http2 import STREAM_INFER, RawGrpcClient, framed, infer_request, request_headers
from tests.support.repository import io

MB = 2**20
OK = (Status.OK, "")
SMALL = framed(infer_request("m", [1]))
X = {"X": np.int32([1])}


@pytest.fixture(autouse=True)
def model(repo):
    """Y has as many values as the first of X says."""
    repo.each("m", io(dims=[-1]), "reply(Y=np.arange(get(r)[0], dtype=np.int32))")


def grpc_server(client):
    (server,) = (each for each in client.server.frontends._serving if isinstance(each, GrpcServer))
    return server


def in_flight(client):
    return grpc_server(client)._port.in_flight


def messages(body):
    """Each with its flag."""
    while body:
        end = 5 + int.from_bytes(body[1:5])
        yield body[0], bytes(body[5:end])
        body = body[end:]


def gated_request(gate):
    x = {"name": "X", "datatype": "BYTES", "shape": [1, 1]}
    x["contents"] = {"bytes_contents": [bytes(gate.path)]}
    return framed(service_pb2.ModelInferRequest(model_name="gated", inputs=[x]).SerializeToString())


def test_a_broken_call_fails_alone_and_says_why(serve):
    zipped = framed(gzip.compress(SMALL[5:]), flag=1)
    cases = [
        (b"", {}, Status.UNIMPLEMENTED, "got none"),
        (SMALL[:3], {}, Status.INTERNAL, "middle of a message"),
        (framed(bytes(MB))[:-1], {}, Status.INTERNAL, "middle of a message"),
        (b'{"inputs": []}', {}, Status.INTERNAL, "not a gRPC message"),
        (b"\0\xff\xff\xff\xff", {}, Status.RESOURCE_EXHAUSTED, "grpc_max_input_size"),
        (zipped, {}, Status.INTERNAL, "no grpc-encoding"),
        (zipped, {"grpc_encoding": "zstd"}, Status.UNIMPLEMENTED, "gzip, deflate"),
        (framed(bytes(9999), 1), {"grpc_encoding": "gzip"}, Status.INTERNAL, "not valid gzip"),
        (SMALL, {"grpc_timeout": "soon"}, Status.INTERNAL, "grpc-timeout"),
        (SMALL, {"big": "x" * 16 * 1024}, Status.RESOURCE_EXHAUSTED, "metadata"),
        (SMALL, {"path": "/né/%41"}, Status.UNIMPLEMENTED, "%41"),
    ]
    client = serve()
    with RawGrpcClient(client) as raw:
        for data, headers, status, says in cases:
            got, detail = raw.call(data, **headers)
            assert got == status and says in detail
            assert raw.call(SMALL, big="x" * 8 * 1024) == OK
    assert in_flight(client) == 0


@pytest.mark.parametrize(
    ("header", "value", "status"), [(b":method", b"PUT", b"405"), (b"content-type", b"a/b", b"415")]
)
def test_a_request_that_is_not_grpc_gets_an_http_error(serve, header, value, status):
    with RawGrpcClient(serve()) as raw:
        headers = dict(request_headers()) | {header: value}
        stream = raw.session.send_request(list(headers.items()), end_stream=True)
        raw.wait(lambda: stream in raw.closed_streams)
        assert raw.headers[stream][b":status"] == status


def test_http_1_on_the_grpc_port_is_hung_up_on(serve):
    client = serve()
    with socket.create_connection((client.host, client.grpc_port), timeout=60) as connection:
        connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: h\r\n\r\n")
        assert b"HTTP/1.1" not in connection.makefile("rb").read()
    assert client.infer("m", X)["Y"].size == 1


def test_a_streams_messages_may_be_cut_anywhere_and_compressed_or_not(serve):
    sent = [infer_request("m", np.full(size, n)) for n, size in enumerate([1, MB, 1, MB, 1], 1)]
    data = b"".join(
        framed(zlib.compress(each), 1) if n in (2, 3) else framed(each)
        for n, each in enumerate(sent)
    )
    with RawGrpcClient(serve()) as raw:
        stream = raw.open(STREAM_INFER, grpc_encoding="deflate")
        for piece in [*(data[n : n + 1] for n in range(80)), data[80:-2], data[-2:]]:
            raw.send(stream, piece)
        raw.send(stream, b"", end=True)
        assert raw.status(stream) == OK
    replies = (
        service_pb2.ModelStreamInferResponse.FromString(m) for _, m in messages(raw.bodies[1])
    )
    assert [each.infer_response.outputs[0].shape[0] for each in replies] == [1, 2, 3, 4, 5]


def test_the_server_itself_ends_a_call_at_its_deadline(repo, serve, tmp_path):
    repo.gated()
    client, gate = serve(), Gate(tmp_path / "gate")
    held = gate.enter(client)
    with RawGrpcClient(client) as raw:
        assert raw.call(gated_request(gate), grpc_timeout="50m")[0] == Status.DEADLINE_EXCEEDED
        assert client.server.queued("gated") == 0
    gate.open()
    held.result()


def test_a_client_that_is_still_sending_is_told_to_stop_after_its_answer(serve):
    with RawGrpcClient(serve()) as raw:
        stream = raw.open()
        raw.send(stream, framed(infer_request("m", [MB])))
        assert raw.status(stream) == OK and raw.closed_streams[stream] == 0
        assert len(raw.bodies[stream]) > 4 * MB


def test_responses_are_compressed_in_order_for_clients_that_take_gzip(repo, serve):
    repo.each("sizes", io(dims=[-1]), "reply(Y=np.zeros(get(r)[0], np.int32))")
    client, sizes = serve(grpc_infer_response_compression_level="high"), [MB, 1, MB, 2]
    assert client.infer("m", {"X": np.int32([MB])})["Y"].tolist() == list(range(MB))
    with RawGrpcClient(client) as raw:
        data = b"".join(framed(infer_request("sizes", [size])) for size in sizes)
        assert raw.call(data, STREAM_INFER, grpc_accept_encoding="identity,gzip") == OK
        assert raw.call(SMALL) == OK
    parse = service_pb2.ModelStreamInferResponse.FromString
    replies = [parse(gzip.decompress(message)) for _, message in messages(raw.bodies[1])]
    assert [each.infer_response.outputs[0].shape[0] for each in replies] == sizes
    assert raw.headers[1][b"grpc-encoding"] == b"gzip" and raw.bodies[3][0] == 0


@pytest.mark.parametrize("sent", [b"", SMALL[:-1], framed(bytes(MB))[: MB // 2]], ids=len)
def test_a_request_that_stalls_is_timed_out_but_not_an_idle_stream(serve, sent):
    client = serve(client_timeout_secs=0.3)
    with RawGrpcClient(client) as raw:
        idle, stalled = raw.open(STREAM_INFER), raw.open()
        raw.send(stalled, sent)
        status, detail = raw.status(stalled)
        assert status == Status.DEADLINE_EXCEEDED and "client_timeout_secs" in detail
        assert in_flight(client) == 0
        raw.send(idle, SMALL, end=True)
        assert raw.status(idle) == OK


def test_an_answer_that_is_not_read_is_dropped(serve):
    client = serve(client_timeout_secs=0.5)
    with RawGrpcClient(client, reads=False) as raw:
        stream = raw.open()
        raw.send(stream, framed(infer_request("m", [4 * MB])), end=True)
        raw.wait(lambda: stream in raw.closed_streams)
        assert raw.closed_streams[stream] == 8  # CANCEL
        until(lambda: not in_flight(client))


def test_bytes_in_flight_are_bounded_and_small_calls_pass(serve):
    client = serve(grpc_max_bytes_in_flight=3 * MB)
    large = {"X": np.ones(MB // 2, np.int32)}
    assert client.infer("m", {"X": np.full(MB, MB, np.int32)})["Y"].size == MB  # Alone.
    with RawGrpcClient(client) as holder:
        holder.send(holder.open(), framed(bytes(4 * MB))[: 2 * MB])
        until(lambda: in_flight(client) > 1.9 * MB)
        for arrays in (large, {"X": np.int32([MB])}):
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*bytes_in_flight"):
                client.infer("m", arrays)
        assert client.infer("m", X)["Y"].size == 1
    until(lambda: not in_flight(client))
    assert client.infer("m", large)["Y"].size == 1


def test_a_stream_that_is_not_read_holds_up_no_other_call_of_its_connection(repo, serve, tmp_path):
    pipelines.flood(repo)
    client = serve()
    x = {"name": "X", "datatype": "BYTES", "shape": [1]}
    x["contents"] = {"bytes_contents": [bytes(tmp_path / "tally")]}
    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        request = service_pb2.ModelInferRequest(model_name="flood", inputs=[x])
        unread = channel.stream_stream(STREAM_INFER)(iter([request.SerializeToString()]))
        until(lambda: in_flight(client))
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        assert len(infer(infer_request("m", [MB // 2]), timeout=60)) > 2 * MB
        unread.cancel()
        until(lambda: not in_flight(client))


def test_answers_that_outgrow_a_streams_estimate_are_bounded_too(serve):
    client = serve(grpc_max_bytes_in_flight=8 * MB)
    with RawGrpcClient(client, reads=False) as raw:
        stream = raw.open(STREAM_INFER)
        raw.send(stream, SMALL)
        raw.wait(lambda: raw.bodies[stream])
        raw.send(stream, framed(infer_request("m", [MB])) * 500)
        until(lambda: not grpc_server(client)._api._streams)
        assert in_flight(client) < 5 * MB  # What it had begun to send.
    until(lambda: not in_flight(client))


def test_requests_that_wait_for_a_slot_do_not_keep_the_sequences_end_unread(repo, serve):
    sequences = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    repo.each("wide", io(dims=[-1]) + sequences, "reply(Y=np.zeros(2**20, np.int32))")

    def request(sequence, start=False, end=False):
        message = service_pb2.ModelInferRequest.FromString(infer_request("wide", [1]))
        message.parameters["sequence_id"].int64_param = sequence
        message.parameters["sequence_start"].bool_param = start
        message.parameters["sequence_end"].bool_param = end
        return framed(message.SerializeToString())

    with RawGrpcClient(serve()) as raw:
        stream = raw.open(STREAM_INFER)
        raw.send(stream, request(1, start=True))
        raw.wait(lambda: raw.bodies[stream])
        waiting = request(2, start=True) + request(2) * 38 + request(2, end=True)
        raw.send(stream, waiting + request(1, end=True), end=True)
        assert raw.status(stream) == OK and len(raw.bodies[stream]) > 42 * 4 * MB


def test_a_watch_of_health_is_ended_when_a_sibling_takes_over(serve):
    client = serve()
    with RawGrpcClient(client) as raw:
        stream = raw.open("/grpc.health.v1.Health/Watch")
        raw.send(stream, framed(b""), end=True)
        raw.wait(lambda: raw.bodies[stream])
        handed_over = background(client.server.hand_over, 4)
        assert raw.status(stream) == (Status.UNAVAILABLE, "the server is stopping")
    handed_over.result()


def test_a_client_that_pings_too_often_is_dismissed_unless_it_gets_answers(serve):
    with RawGrpcClient(serve()) as raw:
        for _ in range(10):
            raw.session.ping()
            assert raw.call(SMALL) == OK
        for _ in range(4):
            raw.session.ping()
        raw.wait(lambda: raw.is_closed)
        assert raw.seen(events.GoAwayReceived)[0].debug_data == b"too_many_pings"


def test_frequent_pings_can_be_permitted(serve):
    client = serve(
        grpc_keepalive_permit_without_calls=True, grpc_http2_min_recv_ping_interval_without_data=0
    )
    with RawGrpcClient(client) as raw:
        for _ in range(20):
            raw.session.ping()
        assert raw.call(SMALL) == OK and not raw.seen(events.GoAwayReceived)


def test_a_flood_of_settings_is_cut_off(serve):
    with RawGrpcClient(serve()) as raw:
        raw.socket.sendall(b"\0\0\0\4\0\0\0\0\0" * 500)
        assert b"too_many_settings" in raw.socket.makefile("rb").read()


def test_a_flood_of_resets_is_cut_off_but_not_a_burst_of_cancellations(serve):
    def cancel(count):
        streams = [raw.open() for _ in range(count)]
        raw.flush()
        for stream in streams:
            raw.session.reset_stream(stream)
        raw.flush()

    with RawGrpcClient(serve()) as raw:
        cancel(5000)
        assert raw.call(SMALL) == OK and not raw.seen(events.GoAwayReceived)
        for _ in range(8):
            cancel(5000)
        raw.wait(lambda: raw.seen(events.GoAwayReceived))


def test_the_server_pings_and_drops_a_client_that_does_not_answer(serve):
    client = serve(grpc_keepalive_time=50, grpc_keepalive_timeout=1000)
    with RawGrpcClient(client) as raw:
        raw.open(STREAM_INFER)
        raw.wait(lambda: len(raw.seen(events.PingReceived)) >= 3)
        while not raw.is_closed:
            raw.read()
    assert client.infer("m", X)["Y"].size == 1


def test_a_call_that_crosses_the_first_goaway_is_answered(serve, monkeypatch):
    monkeypatch.setattr("serve_app.frontends.grpc.connection._GOAWAY_TIMEOUT_S", 60)
    client = serve()
    with RawGrpcClient(client) as raw:
        stream = raw.open()
        raw.session.send_data(stream, SMALL, end_stream=True)
        on_its_way = raw.session.data_to_send()
        stopped = background(client.server.stop, 60)
        while not raw.seen(events.PingReceived):
            raw.read()
        raw.socket.sendall(on_its_way + raw.session.data_to_send())  # And the ping's answer.
        assert raw.status(stream) == OK
        raw.wait(lambda: raw.is_closed)
        last_streams = [each.last_stream_id for each in raw.seen(events.GoAwayReceived)]
        assert last_streams == [2**31 - 1, stream]
    stopped.result()


def test_an_old_connection_finishes_its_calls_within_the_grace(repo, serve, tmp_path):
    repo.gated()
    client = serve(grpc_max_connection_age=500, grpc_max_connection_age_grace=3000)
    gate = Gate(tmp_path / "gate")
    with RawGrpcClient(client) as raw:
        endless, held = raw.open(STREAM_INFER), raw.open()
        raw.send(held, gated_request(gate), end=True)
        raw.wait(lambda: len(raw.seen(events.GoAwayReceived)) == 2)
        gate.open()
        assert raw.status(held) == OK
        raw.wait(lambda: raw.is_closed)
        assert endless not in raw.closed_streams


def test_clients_reconnect_at_the_maximum_age_and_lose_nothing(serve):
    client = serve(grpc_max_connection_age=50)
    with client.triton("grpc") as triton:
        began = time.monotonic()
        while time.monotonic() < began + 1:
            assert triton.infer("m", inputs(triton_aio, X)).as_numpy("Y").size == 1


def test_an_age_of_0_is_no_limit_and_an_idle_connection_is_closed(serve):
    client = serve(grpc_max_connection_age=0, grpc_max_connection_age_grace=0, idle_timeout_secs=1)
    with RawGrpcClient(client) as raw:
        stream = raw.open(STREAM_INFER)
        raw.flush()
        time.sleep(1.3)
        raw.send(stream, SMALL, end=True)
        assert raw.status(stream) == OK and not raw.seen(events.GoAwayReceived)
        raw.wait(lambda: raw.is_closed)


def test_the_async_client_with_many_calls_and_a_stream(serve):
    async def requests():
        for size in (3, MB, 1):
            yield {"model_name": "m", "inputs": inputs(triton_aio, {"X": np.int32([size])})}

    async def ask(port):
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{port}") as triton:
            sizes = [MB if n % 50 == 0 else n for n in range(200)]
            given = [inputs(triton_aio, {"X": np.full(size, size, np.int32)}) for size in sizes]
            results = await asyncio.gather(*(triton.infer("m", each) for each in given))
            for size, result in zip(sizes, results, strict=True):
                assert np.array_equal(result.as_numpy("Y"), np.arange(size))
            return [each.as_numpy("Y").size async for each, _ in triton.stream_infer(requests())]

    assert asyncio.run(ask(serve().grpc_port)) == [3, MB, 1]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_a_client_in_go_finds_the_methods_by_reflection(serve):
    x = {"name": "X", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [100_000]}}
    request, address = (
        json.dumps({"model_name": "m", "inputs": [x]}),
        f"127.0.0.1:{serve().grpc_port}",
    )
    for method, times in (("ModelInfer", 1), ("ModelStreamInfer", 3)):
        name = f"inference.GRPCInferenceService/{method}"
        command = ["grpcurl", "-plaintext", "-max-time", "60", "-d", request * times, address, name]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert printed.count('"100000"') == times
