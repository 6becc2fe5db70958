import numpy as np
import pytest

from tests.support import pipelines
from tests.support.client import background
from tests.support.pipelines import add, ensemble, step
from tests.support.pools import adder
from tests.support.repository import io, tensor
from tests.support.telemetry import scrape, statistics

ON = "response_cache { enable: true }\n"
CACHE = {"cache_config": "local,size=100000"}


def runs(repo, name="m", more=ON, **options):
    """Y is the number of the execution, and Z is X. A negative X is an error."""
    body = """
        runs = 0
        def execute(self, requests):
            self.runs += 1
            assert (get(requests[0]) >= 0).all()
            return [reply(Y=np.int32([self.runs]), Z=get(requests[0]))]
    """
    config = io(dims=[-1, -1], out_dims=[1]) + tensor("output", "Z", dims=[-1, -1]) + more
    repo.python(name, config, body, **options)


def run(client, x, model="m", **options):
    return client.infer(model, {"X": np.int32(x)}, **options)["Y"].item()


def test_the_key_is_the_model_its_version_and_the_inputs(repo, serve):
    runs(repo, more=ON + "version_policy { all {} }", versions=(1, 2))
    runs(repo, "plain", "")
    client = serve(**CACHE)
    assert [run(client, x) for x in ([[1, 2]], [[1, 2]], [[1], [2]], [[1, 3]])] == [1, 1, 2, 3]
    assert run(client, [[1, 2]], protocol="http") == 1
    assert run(client, [[1, 3]], model_version="1") == 1
    assert [run(client, [[1]], "plain") for _ in range(2)] == [1, 2]
    stats, metric = statistics(client, "m/versions/2"), scrape(client)
    found = {name: each["count"] for name, each in stats["inference_stats"].items()}
    assert [found[name] for name in ("success", "cache_hit", "cache_miss", "compute_infer")] == [
        5,
        2,
        3,
        3,
    ]
    assert stats["inference_count"] == stats["execution_count"] == 3
    assert metric("nv_cache_num_hits_per_model", version="2") == 2
    assert metric("nv_cache_num_misses_per_model", model="plain") is None


def test_a_hit_has_the_outputs_asked_for_and_errors_are_not_kept(repo, serve):
    runs(repo)
    client, x = serve(**CACHE), {"X": np.int32([[1]])}
    assert list(client.infer("m", x, outputs=["Z"])) == ["Z"]
    assert client.infer("m", x)["Y"] == 2
    assert client.infer("m", x, outputs=["Z", "Y"])["Y"] == 2
    assert all(background(run, client, [[-1]]).exception() for _ in range(2))
    assert run(client, [[2]]) == 5


def test_whatever_a_model_can_see_of_a_request_is_in_the_key(repo, serve):
    runs(repo)
    adder(repo, "graph", 1, io() + ON)
    client, others = serve(**CACHE), [{}, {"request_id": "a"}, {"parameters": {"p": 1}}]
    assert [run(client, [[1]], **each) for each in others * 2] == [1, 2, 3] * 2
    for each in others:
        run(client, [1], "graph", **each)
    assert statistics(client, "graph")["execution_count"] == 2  # It sees no id.


def test_the_least_recently_used_goes_first(repo, serve):
    runs(repo)
    client = serve(**CACHE)
    sent = [np.full((1, size), n) for n, size in enumerate([10_000] * 3 + [30_000])]
    assert [run(client, sent[n]) for n in (0, 1, 0, 2, 3, 3, 0, 1)] == [1, 2, 1, 3, 4, 5, 1, 6]
    assert client.server.plane.cache.used <= 100_000


def test_a_reload_empties_it_for_the_model_and_its_ensembles(repo, serve):
    repo.constant("m", 1, ON)
    runs(repo, "other")
    ensemble(repo, "e", io() + ON, step("m", "X", "Y"))
    client = serve(**CACHE, model_control_mode="explicit", load_model="*")
    assert [run(client, [0], model) for model in ("e", "e", "m")] == [1, 1, 1]
    assert statistics(client, "m")["inference_stats"]["success"]["count"] == 2
    run(client, [[1]], "other")
    repo.constant("m", 2, ON)
    client.load("m")
    assert len(client.server.plane.cache._entries) == 1
    assert [run(client, [0], "e"), run(client, [0], "m"), run(client, [[1]], "other")] == [2, 2, 1]


def test_a_caller_that_writes_to_an_answer_does_not_change_it(repo, serve):
    repo.constant("m", 1, ON)
    call = "pb.InferenceRequest(model_name='m', inputs=r.inputs()).exec()"
    repo.each("adds", io(), f"reply(Y={call}.output_tensors()[0].as_numpy().__iadd__(1))")
    client = serve(**CACHE)
    assert [run(client, [0], "adds") for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize("settings", [CACHE, {}])
def test_sequences_are_never_cached(repo, serve, settings):
    pipelines.total(repo, more=ON)
    ensemble(repo, "e", "max_batch_size: 2" + io(out_dims=[2]) + ON, step("total", "X", "Y"))
    client = serve(**settings)
    for id, model in enumerate(("total", "e"), 1):
        assert [add(client, id, 1, model, start=n == 0)[0] for n in range(3)] == [1, 2, 3]
