"""Canaries and shadows."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from serve_app.routing import shadow, traffic
from tests.support.client import given, until
from tests.support.pipelines import ensemble, step
from tests.support.repository import io, tensor
from tests.support.telemetry import scrape

X = {"X": np.int32([1])}
VERSION = "reply(Y=np.int32([int(self.args['model_version'])]))"
EXPLICIT = {"model_control_mode": "explicit", "load_model": "*"}


def versions(repo, options, config="", answer=VERSION):
    repo.each("m", io() + config, answer, versions=(1, 2, 3), files={"serve.yaml": options})


def answered(client, count=200, **more):
    """How often each version answered. Each answer must name the version that gave it."""
    replies = [client.post("m", given("X", "INT32", [1], [1]), **more)[1] for _ in range(count)]
    assert all(int(x["model_version"]) == x["outputs"][0]["data"][0] for x in replies), replies
    return Counter(int(each["model_version"]) for each in replies)


def copies(client, outcome):
    return scrape(client)("manta_shadow_requests_total", outcome=outcome)


def test_weights_divide_the_requests_that_name_no_version(repo, serve):
    versions(repo, "traffic: {1: 75%, '2': 25}")
    ensemble(repo, "pipeline", io(), step("m", "X", "Y"))
    client = serve(**EXPLICIT)
    counts = answered(client, 400)
    assert counts.keys() == {1, 2} and 50 < counts[2] < 150
    assert {client.infer("m", X)["Y"].item() for _ in range(80)} == {1, 2}
    assert client.infer("m", X, model_version="3")["Y"] == 3
    assert client.infer("pipeline", X)["Y"] == 1
    before = client.server.loaded
    repo.add("m", None, {"serve.yaml": "traffic: {1: 0, 2: 100}"})
    client.load("m")
    assert answered(client) == {2: 200} and client.infer("pipeline", X)["Y"] == 2
    assert all(client.server.loaded[key] is runner for key, runner in before.items())


@pytest.mark.parametrize(("rate", "run"), [(0.1, 1), (350, 1), (2100, 10), (20_000, 32)])
def test_requests_come_in_runs_only_under_load_and_keep_their_shares(monkeypatch, rate, run):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(traffic, "time", clock)
    source, draws = traffic.Draws(), []
    for _ in range(20_000):
        draws.append(source.take())
        clock.now += 1 / rate
    assert max(Counter(draws).values()) == run
    for some in (draws, draws[::2], draws[:500]):
        assert np.mean(np.array(some) < 0.1) == pytest.approx(0.1, abs=0.01)


def test_a_sequence_stays_on_its_version(repo, serve):
    slots = "oldest { max_candidate_sequences: 99 } max_sequence_idle_microseconds: 600000000"
    versions(repo, "traffic: {1: 50, 2: 50}", f"sequence_batching {{ {slots} }}")
    client = serve(**EXPLICIT)

    def send(id, **flags):
        (version,) = answered(client, 1, parameters={"sequence_id": id, **flags})
        return version

    started = {id: send(id, sequence_start=True) for id in range(1, 21)}
    assert set(started.values()) == {1, 2}
    repo.add("m", None, {"serve.yaml": "traffic: {1: 0, 2: 100}"})
    client.load("m")
    assert {id: send(id, sequence_end=True) for id in started} == started
    assert {send(id, sequence_start=True) for id in started} == {2}
    assert scrape(client)("nv_inference_request_failure") == 0


def test_a_shadow_gets_copies_and_answers_nobody(repo, serve):
    writes = "(get(r).__iadd__(1), reply(Y=get(r) * (1 + (self.args['model_version'] == '3'))))[1]"
    versions(repo, "shadow: {2: 100, 3: 50}", answer=writes)
    client = serve()
    assert {client.infer("m", X)["Y"].item() for _ in range(100)} == {2}
    until(lambda: not any(model.shadow_backlog for model in client.server.plane.models))
    metric = scrape(client)
    assert metric("manta_shadow_requests_total", version="2", outcome="answered") == 100
    assert metric("manta_shadow_differences_total", version="2") == 0
    mirrored = metric("manta_shadow_requests_total", version="3", outcome="answered")
    assert 20 < mirrored == metric("manta_shadow_differences_total", version="3") < 80
    assert metric("nv_inference_request_success") == 100


def test_a_shadow_that_hangs_or_fails_harms_no_request(repo, serve, tmp_path):
    stuck = f"wait_for('{tmp_path}/go') or 1 / 0"
    versions(
        repo,
        "shadow: {3: 100}",
        answer=f"({stuck}) if self.args['model_version'] == '3' else {VERSION}",
    )
    client = serve()
    assert answered(client, 100) == {2: 100}
    assert copies(client, "dropped") == 100 - shadow.MAX_REQUESTS
    (tmp_path / "go").touch()
    until(lambda: copies(client, "failed") == shadow.MAX_REQUESTS)
    assert scrape(client)("nv_inference_request_failure") == 0


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("traffic: {1: 90, 7: 10}", "names version 7, which has no folder"),
        ("traffic: {1: 0}", "every version the weight 0"),
        ("traffic: {1: -1, 2: 5}", "greater than or equal to 0"),
        ("traffic: {1:90}", "traffic"),
        ("shadow: {3: 101}", "less than or equal to 100"),
        ("shadow: {1: 1, 2: 1, 3: 1}", "every version is a shadow"),
    ],
)
def test_wrong_weights(repo, serve, options, says):
    versions(repo, options)
    with pytest.raises(LoadError, match=says):
        serve()


def test_an_ensembles_sequences_stay_on_their_version_when_the_weights_change(repo, serve):
    slots = "oldest { max_candidate_sequences: 9 } max_sequence_idle_microseconds: 600000000"
    versions(repo, "traffic: {1: 100, 2: 0}", f"sequence_batching {{ {slots} }}")
    ensemble(repo, "pipeline", io(), step("m", "X", "Y"))
    client = serve(**EXPLICIT)

    def send(id, **flags):
        return client.infer("pipeline", X, sequence_id=id, **flags)["Y"].item()

    assert send(1, sequence_start=True) == 1
    for weights, id, version in (("{1: 0, 2: 100}", 2, 2), ("{1: 100, 2: 0}", 3, 1)):
        repo.add("m", None, {"serve.yaml": f"traffic: {weights}"})
        client.load("m")
        assert (send(id, sequence_start=True), send(1), send(2)) == (version, 1, 2)


def test_a_shadow_is_cancelled_with_its_client_and_holds_up_no_unload(repo, serve, tmp_path):
    body = f"""
        def initialize(self, args):
            self.path = "{tmp_path}/" + args["model_version"]
        def execute(self, requests):
            pathlib.Path(self.path + ".started").touch()
            deadline = time.monotonic() + 60
            while not requests[0].is_cancelled() and time.monotonic() < deadline:
                time.sleep(0.005)
            pathlib.Path(self.path).write_text(str(requests[0].is_cancelled()))
            return [reply(Y=get(requests[0]))]
    """
    options = {"serve.yaml": "traffic: {1: 100}\nshadow: {2: 100}"}
    repo.python("m", io(), body, options, versions=(1, 2))
    client = serve(**EXPLICIT)
    with client.socket() as connection:
        head = b"POST /v2/models/m/generate HTTP/1.1\r\nContent-Length: 8\r\n\r\n"
        connection.sendall(head + b'{"X": 1}')
        until(lambda: len([*tmp_path.glob("*.started")]) == 2)
    client.unload("m")
    until(lambda: all("unloaded" in row for row in client.index("m")))
    assert [(tmp_path / version).read_text() for version in "12"] == ["True", "True"]


def test_the_answers_of_one_completion_are_of_the_one_version_that_it_names(repo, serve):
    text = tensor("input", "text_input", "BYTES") + tensor("output", "text_output", "BYTES")
    answer = "reply(text_output=np.array([self.args['model_version']], object))"
    options = {"serve.yaml": "openai: true\ntraffic: {1: 50, 2: 50}"}
    repo.each("m", text, answer, versions=(1, 2), files=options)
    seen = set()
    with serve().openai() as api:
        for _ in range(10):
            answer = api.completions.create(model="m", prompt="a", n=4)
            assert {choice.text for choice in answer.choices} == {answer.model_version}
            chunks = list(api.completions.create(model="m", prompt="a", n=4, stream=True))
            texts = {choice.text for chunk in chunks for choice in chunk.choices} - {""}
            assert texts == {chunk.model_version for chunk in chunks}
            seen |= texts | {answer.model_version}
    assert seen == {"1", "2"}


@pytest.mark.parametrize(
    ("input", "output", "says"),
    [
        (("Z", TensorProto.INT32, [1]), "Y", "input"),
        (("X", TensorProto.FLOAT, [1]), "Y", "FP32"),
        (("X", TensorProto.INT32, [2]), "Y", r"\[2\]"),
        (("X", TensorProto.INT32, [1]), "W", "output"),
    ],
)
def test_versions_that_do_not_fit_share_no_traffic(repo, serve, input, output, says):
    def write(name, kind, shape, output):
        nodes = [make_node("Identity", [name], [output])]
        return repo.onnx("m", nodes, {name: (kind, shape)}, {output: (kind, shape)})

    folder = write(*input, output)
    (folder / "1").rename(folder / "2")
    write("X", TensorProto.INT32, [1], "Y")
    repo.add("m", None, {"serve.yaml": "traffic: {1: 100, 2: 0}"})
    client = serve(**EXPLICIT)
    repo.add("m", None, {"serve.yaml": "traffic: {1: 90, 2: 10}"})
    with pytest.raises(InferenceServerException, match=f"version 2 cannot share.*{says}"):
        client.load("m")
    assert {client.infer("m", X)["Y"].item() for _ in range(30)} == {1}


SEQUENCES = "sequence_batching { oldest { max_candidate_sequences: 9 } "
SEQUENCES += "max_sequence_idle_microseconds: 600000000 }"


def test_a_shadows_copy_of_a_sequence_answers_no_client(repo, serve):
    versions(repo, "traffic: {1: 0, 2: 100}\nshadow: {1: 100}", SEQUENCES)
    client = serve()
    assert client.infer("m", X, sequence_id=5, sequence_start=True)["Y"] == 2
    until(lambda: copies(client, "answered") == 1)
    assert client.infer("m", X, sequence_id=5)["Y"] == 2
    until(lambda: copies(client, "answered") == 2)


def test_an_id_that_has_ended_finds_no_older_sequence_on_another_version(repo, serve):
    versions(repo, "traffic: {1: 0, 2: 100}", SEQUENCES)
    client = serve(**EXPLICIT)

    def send(weights=None, **flags):
        if weights:
            repo.add("m", None, {"serve.yaml": f"traffic: {weights}"})
            client.load("m")
        return client.infer("m", X, sequence_id=5, **flags)["Y"].item()

    assert send(sequence_start=True) == 2
    assert [send("{1: 100, 2: 0}", sequence_start=True), send(sequence_end=True)] == [1, 1]
    with pytest.raises(InferenceServerException, match="has ended"):
        send()
    assert [send("{1: 0, 2: 100}", sequence_start=True), send()] == [2, 2]


def test_an_offer_loads_no_version_on_demand(repo, serve):
    versions(repo, "traffic: {1: 0, 2: 100}\npool: main\nload: on_demand", SEQUENCES)
    client = serve()
    assert client.infer("m", X, sequence_id=5, sequence_start=True)["Y"] == 2
    assert scrape(client)("manta_pool_resident_models") == 1


def test_an_iterative_model_is_split_and_names_its_version(repo, serve):
    text = tensor("input", "text_input", "BYTES") + tensor("output", "text_output", "BYTES")
    text += "sequence_batching { iterative_sequence: true }"
    answer = "reply(text_output=np.array([self.args['model_version']], object))"
    options = {"serve.yaml": "openai: true\ntraffic: {1: 50, 2: 50}"}
    repo.each("m", text, answer, versions=(1, 2), files=options)
    client = serve()
    body = {"model": "m", "prompt": "a", "n": 2}
    answers = [client.call("/v1/completions", body)[1] for _ in range(10)]
    seen = {(x["model_version"], choice["text"]) for x in answers for choice in x["choices"]}
    answers = [client.call("/v2/models/m/generate", {"text_input": "a"})[1] for _ in range(10)]
    assert (
        seen
        == {(x["model_version"], x["text_output"]) for x in answers}
        == {("1", "1"), ("2", "2")}
    )
