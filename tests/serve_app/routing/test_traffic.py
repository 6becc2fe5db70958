"""Canaries and shadows."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from serve_app.core.errors import LoadError
from serve_app.routing import shadow, traffic
from tests.support.client import given, until
from tests.support.pipelines import ensemble, step
from tests.support.repository import io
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
