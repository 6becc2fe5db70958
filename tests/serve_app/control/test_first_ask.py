"""Models that load on demand and have no config: they are described when they are first asked."""

import re

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app import Server
from tests.support import pipelines
from tests.support.client import PROTOCOLS, background, given, until
from tests.support.pools import ON_DEMAND, ONE, adder, pool_metrics
from tests.support.repository import io


def _over_grpc(method):
    def ask(client):
        with client.triton("grpc") as triton:
            return getattr(triton, method)("m", as_json=True)

    return ask


ASKS = {
    "metadata": (lambda client: client.call("/v2/models/m")[1]["outputs"][0]["name"], "Y"),
    "config": (lambda client: client.call("/v2/models/m/config")[1]["input"][0]["name"], "X"),
    "gRPC metadata": (lambda c: _over_grpc("get_model_metadata")(c)["inputs"][0]["name"], "X"),
    "gRPC config": (lambda c: _over_grpc("get_model_config")(c)["config"]["input"][0]["name"], "X"),
    "http": (lambda client: client.infer("m", ONE, "http")["Y"], 5),
    "grpc": (lambda client: client.infer("m", ONE)["Y"], 5),
    "generate": (lambda client: client.call("/v2/models/m/generate", {"X": 1})[1]["Y"], 5),
    "stream": (lambda client: pipelines.stream(client, "m", [(ONE, {})] * 3), [5] * 3),
    "another model": (lambda client: client.infer("relay", ONE)["Y"], 5),
}


@pytest.mark.parametrize("way", ASKS)
def test_the_first_to_ask_loads_it_once(repo, serve, way):
    adder(repo, "m", 4, config=None)
    pipelines.relay(repo, "relay", "m", io(), files={"serve.yaml": "pool: none"})
    client = serve(model_defaults=ON_DEMAND)
    assert client.is_ready() and client.is_ready("/v2/models/m/ready")
    assert client.index("m") == ["1 READY"]
    assert client.call("/openapi.json")[0] == client.call("/v2/models/m/stats")[0] == 200
    assert pool_metrics(client, "resident_models") == [0]
    ask, right = ASKS[way]
    assert [each.result() for each in [background(ask, client) for _ in range(8)]] == [right] * 8
    assert client.infer("m", ONE)["Y"] == 5
    assert pool_metrics(client, "resident_models", "cold_loads_total") == [1, 1]


def test_the_python_api_asks_too(repo):
    for name in "abc":
        adder(repo, name, 4, config=None)
    with Server(repo.path, model_defaults=ON_DEMAND) as server:
        assert server.infer("a", ONE)["Y"] == 5
        assert server.config("b")["input"][0]["name"] == "X"
        assert server.metadata("c")["outputs"][0]["name"] == "Y"


def test_a_first_request_is_checked_as_any_other(repo, serve):
    adder(repo, "m", 4, config='backend: "onnxruntime"')
    status, body = serve(model_defaults=ON_DEMAND).post("m", given("X", "FP32", [1], [1]))
    assert status == 400 and "expects 'INT32'" in body["error"]


def test_a_broken_file_fails_its_own_requests_with_the_cause(repo, serve):
    adder(repo, "good", 4, config=None)
    repo.add("broken", None, {"1/model.onnx": b"junk"})
    client = serve(model_defaults=ON_DEMAND)
    for status, body in (client.call("/v2/models/broken"), client.post("broken")):
        assert status == 503 and "cannot load" in body["error"]
        assert str(repo.path) not in body["error"]
    assert "cannot load" in client.index("broken")[0]
    assert client.infer("good", ONE)["Y"] == 5


def test_steps_and_splits_are_described_as_they_load(repo, serve):
    for name in ("first", "later", "idle"):
        adder(repo, name, 4, config=None)
    for name in ("first", "later"):
        pipelines.ensemble(repo, f"over_{name}", io(), pipelines.step(name, "X", "Y"))
    adder(repo, "split", 1, config=None)
    repo.add("split", None, {"2/model.onnx": b"junk", "serve.yaml": "traffic: {1: 50, 2: 50}"})
    at_start = ["over_first", "later", "idle", "split"]
    settings = {"model_control_mode": "explicit", "load_model": at_start, "exit_on_error": False}
    client = serve(model_defaults=ON_DEMAND, **settings)
    assert "UNAVAILABLE" in client.index("split")[0]
    client.load("over_later")
    assert client.infer("over_first", ONE)["Y"] == client.infer("over_later", ONE)["Y"] == 5


def test_a_clients_load_says_at_once_that_a_file_is_broken(repo, serve):
    repo.add("m", None, {"1/model.onnx": b"junk"})
    client = serve(model_defaults=ON_DEMAND, model_control_mode="explicit", load_model="*")
    with pytest.raises(InferenceServerException, match="cannot load"):
        client.load("m")


def test_a_changed_file_is_what_the_first_request_gets_in_poll_mode(repo, serve):
    adder(repo, "m", 4, config=None)
    client = serve(model_defaults=ON_DEMAND, model_control_mode="poll", repository_poll_secs=1)
    adder(repo, "m", 7, config=None)
    adder(repo, "new", 9, config=None)
    until(lambda: client.index("new") == ["1 READY"])
    assert client.infer("new", {"X": np.int32([1])})["Y"] == 10
    until(lambda: client.infer("m", ONE)["Y"] == 8)


def test_an_ensemble_that_comes_later_in_poll_mode_has_its_step_described(repo, serve):
    adder(repo, "m", 4, config=None)
    client = serve(model_defaults=ON_DEMAND, model_control_mode="poll", repository_poll_secs=1)
    pipelines.ensemble(repo, "over", io(), pipelines.step("m", "X", "Y"))
    until(lambda: re.search("READY|UNAVAILABLE", client.index("over")[0]))
    assert client.infer("over", ONE)["Y"] == 5


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("limit", ["max_queued_requests: 1", "max_queued_bytes: 9"])
def test_the_requests_that_wait_for_it_are_bounded(repo, serve, tmp_path, protocol, limit):
    body = f"""
        @staticmethod
        def auto_complete_config(config):
            wait_for({str(tmp_path / "go")!r})
            config.add_input(dict(name="X", data_type="TYPE_INT32", dims=[1]))
            config.add_output(dict(name="Y", data_type="TYPE_INT32", dims=[1]))
            return config
        def execute(self, requests):
            return [reply(Y=get(r)) for r in requests]
    """
    repo.python("m", None, body, {"serve.yaml": limit})
    client = serve(model_defaults=ON_DEMAND)
    calls = [background(client.infer, "m", ONE, protocol) for _ in range(4)]
    until(lambda: sum(call.done() for call in calls) == 3)
    (tmp_path / "go").touch()
    refused = [call for call in calls if limit.replace(":", ",") in str(call.exception())]
    assert len(refused) == 3 and [x.result()["Y"] for x in calls if x not in refused] == [1]
