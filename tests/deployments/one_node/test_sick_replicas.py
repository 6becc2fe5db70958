"""Replicas that die, fail, block or stop under traffic, and what their replacements load."""

import os
import signal

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.storage.snapshot import KEPT_BYTES
from tests.support import cluster
from tests.support.client import background, until
from tests.support.repository import Repository, io
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"
X = {"X": np.int32([1])}
SICKLY = """
    def initialize(self, args):
        self.marker = f"{args['model_repository']}/{os.getpid()}"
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
    options = "{num_replicas: 2, idempotent: true, health_check_timeout_s: 9}"
    repo.python("pair", io() + CPU, SICKLY, files={"serve.yaml": options})
    repo.constant("edited", 1, CPU, files={"1/weights": bytes(KEPT_BYTES)})
    with cluster.Deployed(repo) as server:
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


def test_a_replacement_runs_what_was_loaded_or_the_index_says_why_not(server, repo):
    client, folder = server.client, repo.path / "edited/1"

    def kill():
        (pid,) = until(lambda: cluster.pids(server.app, "edited"))
        os.kill(pid, signal.SIGKILL)
        until(lambda: not client.is_ready("/v2/models/edited/ready"))

    (folder / "model.py").write_text("this is not Python")
    kill()
    assert client.infer("edited", X)["Y"] == 1  # It waits for the replacement.

    (folder / "weights").write_bytes(b"new")
    kill()
    with pytest.raises(InferenceServerException, match="its replica failed to load"):
        client.infer("edited", X)
    (row,) = client.index("edited")
    assert row.startswith("1 UNAVAILABLE") and "weights' has changed since" in row

    (folder / "weights").write_bytes(bytes(KEPT_BYTES))
    until(lambda: client.index("edited") == ["1 READY"])
    until(lambda: background(client.infer, "edited", X).exception() is None)
