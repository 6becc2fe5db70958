"""Two nodes and two ingress replicas, with the steps of each pipeline on different nodes."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from tests.support import cluster, pipelines, stream_contract
from tests.support.client import PROTOCOLS, background, until
from tests.support.pipelines import add, ensemble, step, stream
from tests.support.repository import Repository, io
from tests.support.telemetry import scrape, statistics

MB = 2**20
VECTOR = io(dims=[-1])


def on(node):
    return {"files": {"serve.yaml": f"ray_actor_options: {{resources: {{{node}: 0.01}}}}"}}


@pytest.fixture(scope="module")
def nodes():
    folder = tempfile.mkdtemp(prefix="m")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        nodes = Cluster()
        for name in "ab":
            store = {"object_store_memory": 500 * MB, "include_dashboard": False}
            nodes.add_node(num_cpus=1, num_gpus=0, resources={name: 1}, **store)
        ray.init(nodes.address, log_to_driver=False)
        serve.start(proxy_location="Disabled")
        yield
        ray.shutdown()
        nodes.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def server(nodes, tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("pipelines"))
    repo.each("grow", VECTOR, "reply(Y=np.arange(get(r)[0], dtype=np.int32))", **on("a"))
    repo.each("tail", VECTOR, "reply(Y=get(r)[-3:])", **on("b"))
    ensemble(repo, "across", VECTOR, step("grow", "X", "t"), step("tail", "t", "Y"))
    ensemble(repo, "on_one_node", VECTOR, step("grow", "X", "t"), step("grow", "t", "Y"))
    ensemble(repo, "big", VECTOR, step("grow", "X", "Y"))
    pipelines.relay(repo, "calls_big", "big", VECTOR, **on("b"))
    pipelines.total(repo, "sums", more="instance_group { count: 2 }")
    stream_contract.add_models(repo, **on("b"))
    with cluster.Deployed(repo, "--ingress-replicas=2", "--allow-client-shm=true") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


def test_ingresses_that_share_the_ports_give_the_same_figures(server, client):
    before = statistics(client, "tail")["inference_count"]
    for _ in range(40):
        client.infer("tail", {"X": np.int32([1])}, "http")
    for _ in range(8):
        metric = scrape(client)
        assert metric("nv_inference_count", model="tail") == before + 40
        assert metric("manta_ingress_replicas") == metric("manta_model_replicas", model="sums") == 2


def test_both_ingresses_know_a_region_of_shared_memory(client):
    file = Path(f"/dev/shm/manta-test-{os.getpid()}")
    file.write_bytes(np.int32([7]).tobytes())
    try:
        region = {"key": file.name, "byte_size": 4}
        assert client.call("/v2/systemsharedmemory/region/r/register", region)[0] == 200
        where = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
        x = {"name": "X", "datatype": "INT32", "shape": [1], "parameters": where}
        assert all(client.post("tail", x)[1]["outputs"][0]["data"] == [7] for _ in range(20))
    finally:
        client.call("/v2/systemsharedmemory/unregister", b"")
        file.unlink()


class TestAcrossNodes(stream_contract.StreamContract):
    pass


@pytest.mark.parametrize("size", [5, 4 * MB])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_steps_on_different_nodes_give_the_same_answers(server, client, protocol, size):
    homes = [
        cluster.deployments(server.app, m)[0]["replicas"][0]["node_id"] for m in ("grow", "tail")
    ]
    assert homes[0] != homes[1]
    x, expected = {"X": np.int32([size])}, np.arange(size)
    assert np.array_equal(client.infer("across", x, protocol)["Y"], expected[-3:])
    assert np.array_equal(client.infer("calls_big", x, protocol)["Y"], expected)


@pytest.mark.parametrize(("model", "copies"), [("on_one_node", 1), ("across", 2)])
def test_an_intermediate_is_stored_once_on_each_node_that_needs_it(client, model, copies):
    until(lambda: cluster.store().object_store_bytes_used < 8 * MB)
    before = cluster.store().cumulative_created_bytes
    for _ in range(4):  # Through both ingress replicas, most likely.
        client.infer(model, {"X": np.int32([4 * MB])}, "http")
    assert round((cluster.store().cumulative_created_bytes - before) / (4 * 16 * MB), 1) == copies
    until(lambda: cluster.store().object_store_bytes_used < 8 * MB)


def test_a_sequence_stays_on_its_replica_whichever_way_it_comes(client):
    def run(id):
        flags = ({"start": n == 0, "end": n == 11} for n in range(12))
        answers = [add(client, id, 1, "sums", PROTOCOLS[n % 2], **f) for n, f in enumerate(flags)]
        totals, pids = zip(*answers, strict=True)
        assert totals == tuple(range(1, 13)) and len(set(pids)) == 1
        return pids[0]

    assert len({call.result() for call in [background(run, id) for id in (1, 2, "a", "d")]}) == 2
    flags = [{"sequence_id": 5, "sequence_start": n == 0} for n in range(100)]
    flags[-1]["sequence_end"] = True
    assert stream(client, "sums", [({"X": np.int32([[1]])}, f) for f in flags]) == [*range(1, 101)]


def test_a_sequence_never_continues_after_its_replica_died(server, client):
    (_, doomed), _ = (add(client, id, 1, "sums", start=True) for id in (10, 11))
    os.kill(doomed, signal.SIGKILL)
    with pytest.raises(Exception, match="died"):
        add(client, 10, 1, "sums")
    assert add(client, 11, 1, "sums")[0] == 2

    def is_back():
        return "INVALID_ARGUMENT" in str(background(add, client, 10, 1, "sums").exception())

    until(lambda: all(is_back() for _ in range(10)))
    with pytest.raises(Exception, match="its replica died, and its state was lost"):
        add(client, 10, 1, "sums")
    assert add(client, 10, 7, "sums", start=True, end=True)[0] == 7
    assert add(client, 11, 1, "sums", end=True)[0] == 3
