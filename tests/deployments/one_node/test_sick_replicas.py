"""Replicas that die, fail, block or stop under traffic, and what their replacements load."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import cluster, edits, hub_stub
from tests.support.client import background, until
from tests.support.repository import Repository, io
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"
X = {"X": np.int32([1])}
SICKLY = """
    def initialize(self, args):
        self.marker = f"{args['model_repository']}/{os.getpid()}"
        pathlib.Path(self.marker + ".fails").unlink(missing_ok=True)
    def execute(self, requests):
        assert not os.path.exists(self.marker + ".fails")
        time.sleep(600 if os.path.exists(self.marker + ".blocks") else 0.002)
        return [reply(Y=np.int32([os.getpid()]))]
"""


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("sick"))


@pytest.fixture(scope="module")
def server(repo):
    options = "{num_replicas: 2, idempotent: true, health_check_timeout_s: 9, copy_files: false}"
    repo.python("pair", io() + CPU, SICKLY, files={"serve.yaml": options})
    for name, load in (("pooled", "at_start"), ("cold", "on_demand")):
        options = f"{{pool: two, load: {load}, idempotent: true, copy_files: false}}"
        repo.python(name, io() + CPU, SICKLY, files={"serve.yaml": options})
    edits.save(repo.add("edited", CPU) / "1/model.onnx", megabytes=20)
    repo.constant("coded", 1, CPU, files={"serve.yaml": "pool: main"})
    cache = repo.path / ".cache"
    flags = ["--model-control-mode=explicit", "--load-model=*", f"--model-cache-directory={cache}"]
    flags.append("--pools={two: {num_replicas: 2, health_check_timeout_s: 9}}")
    with cluster.Deployed(repo, *flags) as server:
        server.cache = cache
        yield server


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("killed", "A replica of pair died"),
        ("fails", "fails every request, while the others answer. It is being replaced"),
        ("blocks", "computes nothing while the other replicas answer. It is being replaced"),
        ("stopped", "it is stopped. It is being replaced"),
    ],
)
def test_one_of_two_idempotent_replicas_is_hidden_and_replaced(server, repo, fault, logged):
    with Traffic(server.client, "pair", 2, ("grpc", "http")) as traffic:
        until(lambda: len(traffic.seen) == 2)
        victim, before = min(traffic.seen), len(server.output)
        if fault in ("killed", "stopped"):
            os.kill(victim, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        else:
            (repo.path / f"pair/{victim}.{fault}").touch()
        until(lambda: len(traffic.seen) == 3)
        if fault == "fails":
            assert 0 < len(traffic.errors) < 25
            traffic.errors.clear()
    until(lambda: logged in server.output[before:])


def test_a_model_that_fails_in_one_of_a_pools_replicas_is_avoided_and_loaded_again(server, repo):
    with Traffic(server.client, "pooled", 2, ("grpc", "http")) as traffic:
        until(lambda: len(traffic.seen) == 2)
        pids = set(traffic.seen)
        (marker := repo.path / f"pooled/{min(pids)}.fails").touch()
        until(lambda: not marker.exists())
        assert 0 < len(traffic.errors) < 25
        traffic.errors.clear()
        traffic.seen.clear()
        until(lambda: traffic.seen == pids)


def test_an_on_demand_model_that_blocks_moves_on_and_its_replica_is_replaced(server, repo):
    client = server.client
    (home,) = {client.infer("cold", X)["Y"].item() for _ in range(30)}
    with Traffic(client, "pooled", 2, ("grpc", "http")):  # Its work does not hide the other.
        (repo.path / f"cold/{home}.blocks").touch()
        stuck = background(client.infer, "cold", X)
        with Traffic(client, "cold", 1, ("grpc",)) as traffic:
            assert stuck.result(120)["Y"] != home
        assert home not in traffic.seen
    until(lambda: "in one execution of cold" in server.output)


def kill(server, deployment):
    (pid,) = until(lambda: cluster.pids(server.app, deployment))
    os.kill(pid, signal.SIGKILL)
    until(lambda: pid not in cluster.pids(server.app, deployment))


def test_a_replacement_runs_what_was_loaded_or_the_index_says_why_not(server, repo):
    client, file = server.client, repo.path / "edited/1/model.onnx"
    loaded = edits.librarys(file)
    edits.edit(file)
    kill(server, "manager")
    kill(server, "edited")
    assert edits.served(client, "edited") == loaded  # It waits for the replacement.

    shutil.rmtree(server.cache)  # As on a node that is new.
    kill(server, "edited")
    with pytest.raises(InferenceServerException, match="its replica failed to load"):
        edits.served(client, "edited")
    (row,) = client.index("edited")
    assert row.startswith("1 UNAVAILABLE") and "model.onnx' has changed since" in row

    edits.edit(file, edits.EDITED, edits.WEIGHTS)
    until(lambda: client.index("edited") == ["1 READY"])
    until(lambda: background(edits.served, client, "edited").exception() is None)
    assert edits.served(client, "edited") == loaded

    edits.edit(file)
    client.load("edited")
    assert edits.served(client, "edited") == edits.librarys(file) != loaded


def test_a_pools_replacement_gets_edited_code_as_it_was_even_on_a_new_node(server, repo):
    (repo.path / "coded/1/model.py").write_text("this is not Python")
    shutil.rmtree(server.cache)
    kill(server, "pool-main")
    assert server.client.infer("coded", X)["Y"] == 1


def test_a_model_that_wakes_from_zero_runs_what_was_loaded(server, repo):
    scaling = "autoscaling_config: {min_replicas: 0, look_back_period_s: 0.5, downscale_delay_s: 0}"
    file = edits.save(repo.add("sleepy", CPU, {"serve.yaml": scaling}) / "1/model.onnx", 20)
    loaded = edits.librarys(file)
    server.client.load("sleepy")
    until(lambda: not any(each["replicas"] for each in cluster.deployments(server.app, "sleepy")))
    edits.edit(file)
    assert edits.served(server.client, "sleepy") == loaded


@pytest.mark.long
def test_a_replacement_runs_the_commit_that_was_loaded(server, repo, tmp_path):
    with hub_stub.Hub() as hub:
        commit, loaded = hub_stub.push_embedder(hub, tmp_path, 1)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        actor = {"runtime_env": {"env_vars": variables}}
        options = json.dumps({"source": "hf://org/net", "ray_actor_options": actor})
        repo.add("net", CPU, {"serve.yaml": options})
        server.client.load("net")
        hub_stub.push_embedder(hub, tmp_path, 2)
        shutil.rmtree(tmp_path / "hub")
        kill(server, "net")
        assert hub_stub.embedded(server.client) == loaded
        assert server.client.call("/v2/models/net")[1]["properties"] == {"hf_commit": commit}
