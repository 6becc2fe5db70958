import json
from concurrent.futures import Future

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import pipelines, stream_contract
from tests.support.client import until
from tests.support.local import LocalServer
from tests.support.pipelines import stream
from tests.support.repository import Repository, io, tensor


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("streams"))
    stream_contract.add_models(repo)
    pipelines.counter(repo)
    repo.each("same", io())
    repo.each("failing", io(), "1 / 0")
    repo.each("slow", io(), "(time.sleep(0.2), reply(Y=get(r)))[1]")
    config = (
        "max_batch_size: 2"
        + tensor("input", "X", "FP32", [-1])
        + tensor("output", "Y", "FP32", [-1])
    )
    config += tensor("input", "B", "BOOL", more="optional: true")
    answer = "pb.InferenceResponse([pb.Tensor('Y', get(r))], parameters=json.loads(r.parameters()))"
    repo.each("flat", config, answer)
    server = LocalServer(repo)
    yield server.client
    server.stop()


class TestInOneProcess(stream_contract.StreamContract):
    pass


def x(n, **options):
    return {"X": np.int32([n])}, options


@pytest.mark.parametrize(
    ("n", "told_of_the_end", "expected"),
    [
        (2, False, [0, 1]),
        (2, True, [0, 1, ("r", True)]),
        (0, False, []),
        (-1, True, [0, "negative"]),
        (5000, False, list(range(5000))),
    ],
)
def test_decoupled_responses_and_final_flags(client, n, told_of_the_end, expected):
    request = x(n, request_id="r", enable_empty_final_response=told_of_the_end)
    assert stream(client, "count", [request]) == expected


def test_a_stream_keeps_its_order_and_survives_a_bad_request(client):
    first, error, last = stream(client, "slow", [x(1), ({"Z": np.int32([0])}, {}), x(2)])
    assert (first, last) == (1, 2) and "no input 'Z'" in error
    assert stream(client, "same", [x(n) for n in range(500)]) == list(range(500))


def test_a_client_that_reads_no_answers_gets_no_more_requests_run(repo, serve, tmp_path):
    count = f"open('{tmp_path}/tally', 'ab', buffering=0).write(b'.')"
    repo.each("m", io("BYTES"), f"({count}, reply(Y=np.array([b'x' * 2**21], object)))[1]")
    with pipelines.unread_stream(serve(), "m", b"", times=200) as responses:
        assert stream_contract.settled(tmp_path / "tally") <= 140
        assert sum(1 for _ in responses) == 200


def test_large_unread_answers_take_no_room_from_other_clients(repo, serve, tmp_path):
    count = f"open('{tmp_path}/tally', 'ab', buffering=0).write(b'.')"
    repo.each("m", io("BYTES"), f"({count}, reply(Y=np.array([b'x' * 2**24], object)))[1]")
    client = serve(grpc_max_bytes_in_flight=2**30)
    with pipelines.unread_stream(client, "m", b"", times=128) as unread:
        assert stream_contract.settled(tmp_path / "tally") <= 20
        assert client.infer("m", {"X": np.array([b"x" * 2**20], object)})["Y"].size == 1
        assert unread.is_active()


def test_a_stream_lets_thousands_of_small_requests_into_a_decoupled_model(repo, serve):
    body = """
        held = []
        def execute(self, requests):
            self.held.append(requests[0].get_response_sender())
            for sender in self.held if len(self.held) == 2000 else ():
                sender.send(reply(Y=np.int32([1])), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    repo.python("m", io(out_dims=[-1]) + pipelines.DECOUPLED, body)
    assert stream(serve(), "m", [x(1)] * 2000) == [1] * 2000


def test_a_client_that_stops_reading_does_not_keep_a_synchronous_model(repo, serve, tmp_path):
    body = """
        def execute(self, requests):
            sender, path = requests[0].get_response_sender(), get(requests[0]).item().decode()
            while path and not sender.is_cancelled():
                pathlib.Path(path).touch()
                sender.send(reply(Y=np.array([b"x" * 2**18], object)))
            sender.send(reply(Y=np.array([b"end"], object)), 1)
    """
    repo.python("m", pipelines.FLOOD + pipelines.DECOUPLED, body)
    client = serve()
    with pipelines.unread_stream(client, "m", str(tmp_path / "began").encode()) as unread:
        until((tmp_path / "began").exists)
        assert stream(client, "m", [({"X": np.array([b""], object)}, {})]) == [b"end"]
        unread.cancel()


def test_an_error_can_end_the_stream_with_a_status(client):
    (error,) = stream(client, "nobody", [x(1)], headers={"triton_grpc_error": "true"})
    assert "NOT_FOUND" in error


@pytest.mark.parametrize(("protocol", "status"), [("http", "501"), ("grpc", "UNIMPLEMENTED")])
def test_a_decoupled_model_needs_a_stream(client, protocol, status):
    with pytest.raises(InferenceServerException, match=f"{status}.*decoupled"):
        client.infer("count", x(1)[0], protocol)


def test_generate(client):
    body = {"X": [1.5, 2], "top": 3, "parameters": {"B": True, "mode": "a"}}
    expected = {"model_name": "flat", "model_version": "1", "Y": [1.5, 2], "top": 3, "mode": "a"}
    assert client.call("/v2/models/flat/generate", body) == (200, expected)
    assert client.call("/v2/models/count/versions/1/generate", {"X": 1, "id": "a"}) == (
        200,
        {"id": "a", "model_name": "count", "model_version": "1", "Y": 0},
    )


@pytest.mark.parametrize(
    ("model", "body", "status", "says"),
    [
        ("count", {"X": 2}, 400, "gave more"),
        ("count", {"X": 0}, 400, "gave none"),
        ("count", {"X": -1}, 500, "negative"),
        ("same", {"X": [1, 2]}, 400, "has 2 values"),
        ("same", {"X": "1"}, 400, "whole numbers"),
        ("same", {}, 400, "lacks"),
        ("same", {"X": 1, "p": [1]}, 400, "'p'"),
        ("same", {"X": 1, "parameters": {"X": 2}}, 400, "twice"),
        ("same", b"[1]", 400, "Expected `object`"),
    ],
)
def test_generate_errors(client, model, body, status, says):
    got, reply = client.call(f"/v2/models/{model}/generate", body)
    assert got == status and says in reply["error"]


@pytest.mark.parametrize(
    ("model", "body", "status", "events"),
    [
        ("count", {"X": 3}, 200, [0, 1, 2]),
        ("count", {"X": 0}, 200, []),
        ("count", {"X": -1}, 200, [0, "negative"]),
        ("same", {"X": 7}, 200, [7]),
        ("failing", {"X": 1}, 500, ["ZeroDivisionError: division by zero"]),
    ],
)
def test_generate_stream(client, model, body, status, events):
    response, data = client.raw(f"/v2/models/{model}/generate_stream", body)
    got = [json.loads(event.removeprefix(b"data: ")) for event in data.split(b"\n\n")[:-1]]
    assert (response.status, [event.get("Y", event.get("error")) for event in got]) == (
        status,
        events,
    )
    assert response.getheader("Content-Type").startswith("text/event-stream")


def test_a_wrong_request_gets_no_stream(client):
    status, reply = client.call("/v2/models/same/generate_stream", {})
    assert status == 400 and "lacks" in reply["error"]


def test_events_reach_an_http_1_0_proxy_without_chunks(client):
    with client.socket() as connection:
        head = b"POST /v2/models/count/generate_stream HTTP/1.0\r\nContent-Length: 8\r\n\r\n"
        connection.sendall(head + b'{"X": 1}')
        body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert body == b'data: {"model_name":"count","model_version":"1","Y":0}\n\n'


def test_an_idle_stream_does_not_hold_up_a_stop(repo, serve):
    repo.each("m", io())
    client, ended = serve(), Future()
    with client.triton("grpc") as triton:
        triton.start_stream(lambda result, error: ended.set_result(str(error)))
        client.infer("m", x(1)[0])
        client.server.stop(grace_s=600)
        assert "UNAVAILABLE" in ended.result()
