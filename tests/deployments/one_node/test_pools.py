"""Pools on Ray: processes, affinity, pipelines in one trip, and deaths."""

import os
import signal

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import cluster, pipelines
from tests.support.client import background, until
from tests.support.pools import ONE, adder, events, heavy, pool_metrics
from tests.support.repository import Repository, io
from tests.support.telemetry import scrape, statistics
from tests.support.traffic import Traffic

POOLED = "--model-defaults={pool: main, pool_python: true}"
IN_PAIR = {"serve.yaml": "{pool: pair, load: on_demand}"}
WARM_UP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("pools") / "models")
    adder(repo, "plus", 1)
    adder(repo, "reloaded", 10)
    pipelines.relay(repo, "relay", "plus", io() + WARM_UP)
    steps = [("plus", "X", "a"), ("reloaded", "a", "Y")]
    pipelines.ensemble(repo, "steps", io(), *(pipelines.step(*each) for each in steps))
    repo.each("pid", io(), "reply(Y=np.int32([os.getpid()]))")
    repo.each("same", io(dims=[-1]))
    steps = [("same", "X", "a"), ("same", "a", "Y")]
    pipelines.ensemble(repo, "large", io(dims=[-1]), *(pipelines.step(*each) for each in steps))
    repo.each("killer", io(), "os._exit(1)")
    for number in range(12):
        heavy(repo, f"cold{number}", 1, files=IN_PAIR)
    repo.each("hot", io(), "time.sleep(0.02) or reply(Y=np.int32([os.getpid()]))", files=IN_PAIR)
    pipelines.total(repo, "pair_total", files=IN_PAIR)
    call = "pb.InferenceRequest(model_name='pair_total', inputs=r.inputs(), flags=r.flags(), "
    call += "correlation_id=r.correlation_id()).exec()"
    repo.each("pair_relay", "max_batch_size: 2" + io(out_dims=[2]), call, files=IN_PAIR)
    flags = [POOLED, "--pools={pair: {num_replicas: 2}}", *cluster.conformance_flags()]
    with cluster.Deployed(repo, "--force-cpu=true", *flags) as server:
        server.repo = repo
        yield server


def pid_of(server, model="pid"):
    return server.client.infer(model, ONE)["Y"].item()


@cluster.needs_conformance
def test_conformance(server):
    cluster.check_conformance(server, "core", "pipelines", "operations", "control")


def test_a_load_starts_no_process_and_a_reload_of_a_step_loses_no_request(server):
    client, apps = server.client, cluster.model_apps(server.app)
    assert len(apps) == 2
    with Traffic(client, "steps") as traffic:
        for amount in (20, 30):
            adder(server.repo, "reloaded", amount)
            client.load("reloaded")
            traffic.go_on()
    assert traffic.seen == {12, 22, 32}
    heavy(server.repo, "new", 1)
    client.load("new")
    assert pid_of(server, "new") == pid_of(server)
    client.unload("new")
    until(lambda: "new" in events(server.repo, "unload"))
    assert cluster.model_apps(server.app) == apps


def test_a_pipeline_runs_in_the_pool_while_the_ingress_is_stopped_and_uses_no_store(
    server, tmp_path
):
    client, x = server.client, np.arange(3 * 2**20, dtype=np.int32)
    stored = cluster.store().cumulative_created_bytes
    assert np.array_equal(client.infer("large", {"X": x})["Y"], x)
    assert cluster.store().cumulative_created_bytes - stored < x.nbytes
    assert statistics(client, "same")["inference_count"] == 2

    (ingress,) = cluster.pids(server.app, "ingress")
    server.repo.each("stop", io(), f"os.kill({ingress}, {signal.SIGSTOP:d}) or reply(Y=get(r))")
    server.repo.each("resume", io(), f"os.kill({ingress}, {signal.SIGCONT:d}) or reply(Y=get(r))")
    steps = [("stop", "X", "a"), ("relay", "a", "b"), ("resume", "b", "Y")]
    pipelines.ensemble(server.repo, "alone", io(), *(pipelines.step(*each) for each in steps))
    client.load("alone")
    try:
        assert client.infer("alone", ONE, client_timeout=60)["Y"] == 2
    finally:
        os.kill(ingress, signal.SIGCONT)


def test_two_replicas_hold_different_models_and_a_hot_one_spreads(server):
    client, names = server.client, [f"cold{number}" for number in range(12)]
    bursts = {name: [background(pid_of, server, name) for _ in range(4)] for name in names}
    homes = {name: {each.result() for each in burst} for name, burst in bursts.items()}
    assert all(homes[name] == {pid_of(server, name)} for name in names)
    assert len(set().union(*homes.values())) == 2
    assert sorted(name for name in events(server.repo, "load") if name in names) == sorted(names)
    assert pool_metrics(client, "cold_loads_total", pool="pair")[0] >= 12
    with Traffic(client, "hot") as traffic:
        until(lambda: len(traffic.seen) == 2)
    assert scrape(client)("manta_model_replicas", model="hot") == 2


def test_a_sequence_has_one_replica_whether_a_client_or_a_neighbour_sends_to_it(server):
    for id in (1, 2):
        pipelines.add(server.client, id, 5, "pair_total", start=True)
        assert pipelines.add(server.client, id, 1, "pair_relay")[0] == 6
        assert pipelines.add(server.client, id, 1, "pair_total", end=True)[0] == 7


def test_a_model_that_fails_or_exits_as_it_loads_harms_no_neighbour(server):
    client = server.client
    with Traffic(client, "plus"):
        for code, says in (("1 / 0", "ZeroDivisionError"), ("os._exit(1)", "died while it loaded")):
            body = f"def initialize(self, args): {code}\ndef execute(self, requests): pass"
            server.repo.python("bad", io(), body)
            with pytest.raises(InferenceServerException, match=says):
                client.load("bad")
    until(client.is_ready)


def test_the_pool_outlives_the_manager_and_comes_back_with_its_models_as_they_were(server):
    client, before = server.client, pid_of(server)
    (manager,) = cluster.pids(server.app, "manager")
    server.repo.add("pid", None, {"1/model.py": "broken since"})
    with Traffic(client, "steps"):
        os.kill(manager, signal.SIGKILL)
        until(lambda: cluster.pids(server.app, "manager") not in ([], [manager]))
        assert client.index("pid") == ["1 READY"] and pid_of(server) == before
        resident = pool_metrics(client, "resident_models")
        os.kill(before, signal.SIGKILL)
        until(lambda: cluster.pids(server.app, "pool-main") not in ([], [before]))
        until(lambda: pool_metrics(client, "resident_models") >= resident)
    assert pid_of(server) != before


def test_a_model_that_keeps_killing_its_pool_is_set_aside(server):
    client = server.client

    def is_refused():
        with pytest.raises(InferenceServerException) as error:
            client.infer("killer", ONE)
        return "set aside" in str(error.value)

    with Traffic(client, "plus", clients=1) as traffic:
        until(is_refused)
        traffic.forgive()
    assert "UNAVAILABLE it was set aside" in client.index("killer")[0]
    assert client.index("plus") == ["1 READY"]
    assert client.is_ready() and not client.is_ready("/v2/models/killer/ready")
    client.load("killer")
    assert client.index("killer") == ["1 READY"]
