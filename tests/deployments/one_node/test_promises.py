"""The promises on Ray, with those that only a replica's death can test."""

import os
import signal

import numpy as np
import pytest

from tests.support import cluster, pipelines, promises
from tests.support.client import Gate, background, until
from tests.support.promises import PLACEMENTS, bearer
from tests.support.repository import Repository, io
from tests.support.telemetry import scrape

KEY = bearer("root")
TEXT = "max_batch_size: 8" + io("BYTES", out="INT32", out_dims=[3])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    promises.write_models(repo := Repository(folder / "models"))
    pooled = {"serve.yaml": PLACEMENTS["pool"]}
    repo.each("first", "max_batch_size: 8" + io("BYTES"), files=pooled)
    for placement, options in PLACEMENTS.items():
        repo.gated(f"{placement}-gated", files={"serve.yaml": options})
        steps = [("first", "X", "a"), (f"{placement}-gated", "a", "Y")]
        pipelines.ensemble(repo, f"{placement}-steps", TEXT, *(pipelines.step(*x) for x in steps))
    hold = "reply(Y=np.int32([__import__('ctypes').PyDLL(None).sleep(get(r).item()), os.getpid()]))"
    repo.each("patient", io(out_dims=[2]), hold, files=pooled)
    timeout = {"serve.yaml": PLACEMENTS["pool"] + "execution_timeout_s: 0.5"}
    repo.each("timed", io(out_dims=[2]), hold, files=timeout)
    (folder / "keys").write_text(promises.KEYS)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in promises.SETTINGS.items()]
    with cluster.Deployed(repo, f"--api-keys={folder}/keys", *flags) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


class TestOnRay(promises.Promises):
    pass


@pytest.mark.parametrize("placement", sorted(PLACEMENTS.keys() - {"ingress"}))
def test_a_death_fails_only_the_ensembles_request_that_was_running(client, placement, tmp_path):
    def ask(given):
        return background(client.infer, f"{placement}-steps", given, headers=KEY)

    gate, pid = Gate(tmp_path / "gate"), ask(Gate.OPEN).result(60)["Y"][0, 0]
    running = ask(gate.input)
    until(lambda: gate.reached)
    waiting, model = [ask(Gate.OPEN) for _ in range(7)], f"{placement}-gated"
    until(lambda: scrape(client, KEY)("nv_inference_pending_request_count", model=model) == 7)
    os.kill(pid, signal.SIGKILL)
    assert "died" in str(running.exception(120))
    assert [each.exception(120) for each in waiting] == [None] * 7


def test_a_timeout_in_a_pool_ends_a_model_that_holds_the_gil_and_no_neighbour_that_does(client):
    def hold(model, seconds):
        return background(client.infer, model, {"X": np.int32([seconds])}, headers=KEY)

    pid = hold("timed", 0).result(60)["Y"][1]
    assert hold("patient", 5).result(60)["Y"][1] == pid
    assert "died" in str(hold("timed", 600).exception(60))
    assert hold("patient", 0).result(120)["Y"][1] != pid
