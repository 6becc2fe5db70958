"""Overload, and clients that send too much or too slowly."""

import contextlib
import gzip
import json
import queue
import socket
import time
import tracemalloc

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from serve_app.core.log import without_paths
from tests.support import pipelines
from tests.support.client import PROTOCOLS, Gate, background, until
from tests.support.repository import io

MB = 2**20
X = {"X": np.int32([1])}
HEAD = b"POST /v2/models/m/infer HTTP/1.1\r\nInference-Header-Content-Length: 0\r\n"


@pytest.fixture(autouse=True)
def model(repo):
    """Y has as many values as the first of X says."""
    repo.each("m", io(dims=[-1]), "reply(Y=np.zeros(get(r)[0], np.int32))")


def head(length):
    return HEAD + b"Content-Length: %d\r\n\r\n" % length


def asking_for(count):
    return head(4) + np.int32(count).tobytes()


def in_flight(client):
    return sum(
        each._port.in_flight for each in client.server.frontends._serving if hasattr(each, "_port")
    )


def rest_of(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("sent", [HEAD, head(100) + b"x", head(MB) + bytes(MB // 2)], ids=len)
def test_a_request_that_trickles_gets_408(serve, sent):
    client = serve(client_timeout_secs=0.3)
    with client.socket() as connection:
        connection.sendall(sent)
        connection.settimeout(0.05)
        for _ in range(90):
            with contextlib.suppress(TimeoutError):
                connection.sendall(b"x")
                assert connection.recv(12) == b"HTTP/1.1 408"
                break
        else:
            pytest.fail("it was never timed out")
    assert in_flight(client) == 0


def test_an_idle_connection_is_closed_but_not_one_that_waits_for_a_model(repo, serve, tmp_path):
    repo.gated()
    client, gate = serve(idle_timeout_secs=1, client_timeout_secs=1), Gate(tmp_path / "gate")
    held = [gate.enter(client, protocol=protocol) for protocol in PROTOCOLS]
    with client.socket() as connection:
        connection.sendall(asking_for(1))
        assert rest_of(connection).startswith(b"HTTP/1.1 200")
    time.sleep(0.5)
    gate.open()
    assert all(answer.result()["Y"].shape == (1, 3) for answer in held)


def test_a_client_that_does_not_read_is_cut_off(serve):
    client = serve(client_timeout_secs=2)
    with client.socket() as connection:
        connection.sendall(asking_for(16 * MB))
        until(lambda: in_flight(client))
        until(lambda: not in_flight(client))
        with contextlib.suppress(ConnectionResetError):
            assert len(rest_of(connection)) < 64 * MB


def test_bytes_in_flight_are_bounded_and_small_requests_pass(serve):
    client = serve(http_max_bytes_in_flight=3 * MB)
    large = {"X": np.ones(MB // 2, np.int32)}
    assert client.infer("m", {"X": np.full(MB, MB, np.int32)}, "http")["Y"].size == MB  # Alone.
    with client.socket() as holder:
        holder.sendall(head(4 * MB) + bytes(2 * MB))
        until(lambda: in_flight(client) == 2 * MB)
        for arrays in (large, {"X": np.int32([MB])}):
            with pytest.raises(InferenceServerException, match=r"503.*http_max_bytes_in_flight"):
                client.infer("m", arrays, "http")
        assert client.infer("m", X, "http")["Y"].size == 1
    until(lambda: not in_flight(client))
    assert client.infer("m", large, "http")["Y"].size == 1


def test_connections_past_the_limit_get_503_but_health_is_answered(serve):
    client = serve(max_connections=2)
    with client.socket() as first, client.socket() as second:
        for connection in (first, second):
            connection.sendall(asking_for(1))
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        with pytest.raises(InferenceServerException, match=r"503.*max_connections"):
            client.infer("m", X, "http")
        assert client.is_ready()
    until(lambda: background(client.infer, "m", X, "http").exception() is None)


def test_streams_past_the_limit_are_refused(serve):
    client, requests = serve(max_connections=1), queue.Queue()
    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        requests.put(service_pb2.ModelInferRequest(model_name="absent"))
        assert (
            "absent" in next(held := stub.ModelStreamInfer(iter(requests.get, None))).error_message
        )
        with pytest.raises(grpc.RpcError, match="too many streams"):
            next(stub.ModelStreamInfer(iter([])))
        requests.put(None)
        assert list(held) == []


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_grpc_message_past_the_limit(serve, compression):
    client = serve(grpc_max_input_size=MB)
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        client.infer("m", {"X": np.ones(MB, np.int32)}, compression_algorithm=compression)
    assert client.infer("m", X)["Y"].size == 1


def tensors(count, shape=(1,)):
    one = {"name": "X", "datatype": "INT32", "shape": shape, "data": [1]}
    return json.dumps({"inputs": [one] * count}).encode()


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (lambda: bytes(200 * MB), "exceeds the limit"),
        (lambda: b'{"inputs": [{"data": [' + b"[]," * 3 * MB, "arrays and objects"),
        (lambda: b'{"parameters": {"a": ' + b"[" * MB, "nested too deeply"),
        (lambda: b'{"parameters": {"b": NaN, "a": ' + b"[" * MB, "nested too deeply"),
        (lambda: tensors(1, [1] * 100_000), "has shape"),
        (lambda: tensors(1, [2**40]), "has 1 values"),
        (lambda: tensors(20_000), "given twice"),
    ],
    ids=["size", "containers", "depth", "depth and NaN", "rank", "elements", "tensors"],
)
def test_a_bomb_is_refused_in_little_memory(serve, body, says):
    client, packed = serve(http_max_input_size=10 * MB), gzip.compress(body(), 1)
    tracemalloc.start()
    try:
        status, reply = client.call("/v2/models/m/infer", packed, {"Content-Encoding": "gzip"})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 400 and says in reply["error"] and len(reply["error"]) < 300
    assert peak < 40 * MB


def test_a_flooded_and_stuck_model_sheds_load_and_starves_no_other(repo, serve, tmp_path):
    repo.gated(files={"serve.yaml": "max_queued_requests: 4"})
    client, gate = serve(), Gate(tmp_path / "gate")
    held = gate.enter(client)
    flood = [background(client.infer, "gated", Gate.OPEN, PROTOCOLS[n % 2]) for n in range(40)]
    until(lambda: sum(call.done() for call in flood) == 36)
    refused = [str(call.exception()) for call in flood if call.done()]
    assert all("queue of 'gated' is full" in cause for cause in refused)
    assert {cause.partition("]")[0] for cause in refused} == {"[503", "[StatusCode.UNAVAILABLE"}
    assert client.is_ready() and client.infer("m", X)["Y"].size == 1
    gate.open()
    assert held.result() and sum(call.exception() is None for call in flood) == 4


def test_a_client_that_pipelines_and_leaves_cancels_its_requests(repo, serve, tmp_path):
    pipelines.patient(repo)
    client, gate = serve(), Gate(tmp_path / "gate")
    body = bytes(gate.path)
    with client.socket() as connection:
        connection.sendall((head(len(body)).replace(b"/m/", b"/patient/") + body) * 3)
        until(lambda: gate.reached)
    until(gate.path.exists, 30)  # After 60 s the model gives up by itself.


def test_a_model_past_its_timeout_is_not_ready_until_it_returns(repo, serve, tmp_path):
    repo.gated(files={"serve.yaml": "execution_timeout_s: 2"})
    client, gate = serve(), Gate(tmp_path / "gate")
    held, queued = gate.enter(client), background(client.infer, "gated", Gate.OPEN)
    assert "ran past its execution timeout of 2 s" in str(held.exception())
    for later in (queued, background(client.infer, "gated", Gate.OPEN)):
        assert "stuck in an earlier request" in str(later.exception())
    assert not client.is_ready() and not client.is_ready("/v2/models/gated/ready")
    gate.open()
    until(client.is_ready)
    assert client.infer("gated", Gate.OPEN)["Y"][0, 1] == 2


def test_a_timeout_ends_the_sequence(repo, serve, tmp_path):
    config = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    repo.gated(more=config, files={"serve.yaml": "execution_timeout_s: 0.5"})
    client, gate = serve(), Gate(tmp_path / "gate")
    assert "timeout" in str(gate.enter(client, sequence_id=1, sequence_start=True).exception())
    gate.open()
    until(client.is_ready)
    with pytest.raises(InferenceServerException, match="sequence_start begins it anew"):
        client.infer("gated", Gate.OPEN, sequence_id=1)


def test_a_slow_reader_does_not_use_up_the_models_time(repo, serve, tmp_path):
    pipelines.flood(repo, files={"serve.yaml": "execution_timeout_s: 2"})
    client = serve()
    with pipelines.unread_stream(client, "flood", bytes(tmp_path / "tally")) as responses:
        next(responses)
        time.sleep(2.5)
        assert client.is_ready()


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("No such file: '/tmp/My Models/m/1/w.bin'", "No such file: '.../w.bin'"),
        ("open:/tmp//a/k.pem, a->/tmp/x/y", "open:.../k.pem, a->.../y"),
        ("PATH=/usr/bin:/tmp/own/sbin in sqlite:////tmp/db/x", "PATH=.../bin:.../sbin in sqlite:///.../x"),
        ("http://tmp/a/b and 'x/tmp/b'", "http://tmp/a/b and 'x/tmp/b'"),
    ],
)  # fmt: skip
def test_paths_are_found_wherever_they_stand(text, told):
    assert without_paths(text) == told


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_models_error_keeps_the_servers_paths_to_itself(repo, serve, protocol):
    said = "f'{__file__}, file://{np.__file__}, /v2/models/m, a/tmp/b and http://h/tmp/c'"
    repo.each("tells", io(), f"pb.InferenceResponse(error=pb.TritonError({said}))")
    repo.each("opens", io(), "open(os.path.dirname(__file__) + '/absent.bin')")
    client = serve()
    told, opened = (
        background(client.infer, name, X, protocol).exception().message()
        for name in ("tells", "opens")
    )
    assert told == ".../model.py, file://.../__init__.py, /v2/models/m, a/tmp/b and http://h/tmp/c"
    assert opened.endswith("No such file or directory: '.../absent.bin'")
