"""Models in the ingress: no process of their own, and no harm to the ports' other traffic."""

import os
import signal
import time

import pytest
from ray import serve
from tritonclient.utils import InferenceServerException

from deployments.app import build_app
from deployments.handle import connect
from tests.support import cluster, pipelines
from tests.support.client import Client, Gate, background, free_ports, until
from tests.support.pools import ONE, adder, pool_metrics
from tests.support.repository import Repository, io
from tests.support.traffic import Traffic

IN_INGRESS = "--model-defaults={pool: ingress, pool_python: true}"
HERE = {"serve.yaml": "pool: ingress"}
PID = "reply(Y=np.int32([os.getpid()]))"
_SPINS = """
    def execute(self, requests):
        path = get(requests[0]).item().decode()
        pathlib.Path(path + ".started").touch()
        while not os.path.exists(path):
            for _ in range(10**6):
                pass
        return [reply(Y=np.int32([1]))]
"""


class TestOneIngress:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        repo = Repository(tmp_path_factory.mktemp("ingress") / "models")
        adder(repo, "plus", 1)
        adder(repo, "reloaded", 10)
        adder(repo, "cold", 4, config=None)
        repo.add("cold", None, {"serve.yaml": "load: on_demand"})
        steps = [("plus", "X", "a"), ("reloaded", "a", "Y")]
        pipelines.ensemble(repo, "steps", io(), *(pipelines.step(*each) for each in steps))
        pipelines.relay(repo, "outside", "steps", io(), files={"serve.yaml": "pool: none"})
        repo.each("pid", io(), PID)
        repo.each("killer", io(), "os._exit(1)")
        repo.gated()
        repo.python("spins", "max_batch_size: 1" + io("BYTES", out="INT32"), _SPINS)
        timeout = {"serve.yaml": "execution_timeout_s: 0.5"}
        repo.each("stuck", io(), "time.sleep(600)", files=timeout)
        flags = [IN_INGRESS, "--force-cpu=true", *cluster.conformance_flags()]
        with cluster.Deployed(repo, *flags) as server:
            server.repo = repo
            yield server

    @cluster.needs_conformance
    def test_conformance(self, server):
        cluster.check_conformance(server, "core", "pipelines", "operations", "control")

    def test_they_run_in_the_ingress_and_other_models_and_handles_reach_them(self, server):
        assert [server.client.infer("pid", ONE)["Y"]] == cluster.pids(server.app, "ingress")
        assert not any("~pool-" in app for app in cluster.model_apps(server.app))
        assert server.client.infer("outside", ONE)["Y"] == 12
        assert connect(server.app).infer("cold", ONE)["Y"] == 5
        assert pool_metrics(server.client, "cold_loads_total", pool="ingress") == [1]

    @pytest.mark.parametrize("model", ["gated", "spins"])
    def test_a_slow_model_holds_up_no_probe_and_no_other_model(self, server, model, tmp_path):
        client, gate = server.client, Gate(tmp_path / "gate")
        held = gate.enter(client, model)
        for _ in range(20):
            assert client.is_ready() and client.infer("outside", ONE)["Y"] == 12
        assert not held.done()
        gate.open()
        held.result()

    def test_a_reload_fails_no_request(self, server):
        with Traffic(server.client, "steps") as here, Traffic(server.client, "outside", 1) as there:
            for amount in (20, 10):
                adder(server.repo, "reloaded", amount)
                server.client.load("reloaded")
                here.go_on(), there.go_on()
        assert here.seen == there.seen == {12, 22}

    def test_they_serve_while_the_manager_is_replaced(self, server):
        (manager,) = cluster.pids(server.app, "manager")
        with Traffic(server.client, "steps", 1):
            os.kill(manager, signal.SIGKILL)
            server.await_output("takes over")
            server.client.load("plus")
        assert server.client.index("pid") == ["1 READY"]

    def test_an_execution_timeout_replaces_the_ingress_after_the_others_answers(
        self, server, tmp_path
    ):
        client, gate = server.client, Gate(tmp_path / "gate")
        pid, held = client.infer("pid", ONE)["Y"], gate.enter(server.client)
        with pytest.raises(InferenceServerException, match="execution timeout"):
            client.infer("stuck", ONE)
        time.sleep(0.5)
        gate.open()
        assert held.result()["Y"][0, 0] == pid
        until(lambda: set(cluster.pids(server.app, "ingress")) - {pid.item()} and client.is_ready())
        assert client.infer("pid", ONE)["Y"] != pid

    def test_a_model_that_keeps_killing_it_is_set_aside(self, server):
        client = server.client

        def is_set_aside():
            until(client.is_ready)
            return "set aside" in str(background(client.infer, "killer", ONE).exception())

        until(is_set_aside)
        assert client.infer("outside", ONE)["Y"] == 12 and client.is_ready()
        assert "set aside" in client.index("killer")[0]


def test_every_ingress_has_them_and_one_that_crashes_as_it_loads_fails_alone(repo):
    repo.each("pid", io(), PID, files=HERE)
    repo.python("crash", io(), "def initialize(self, args): os._exit(1)\nexecute = None", HERE)
    for number in range(6):
        adder(repo, f"cold{number}", 1, config=None)
        repo.add(f"cold{number}", None, {"serve.yaml": "{pool: ingress, load: on_demand}"})
    flags = ["--ingress-replicas=2", "--exit-on-error=false", "--strict-readiness=false"]
    with cluster.Deployed(repo, "--force-cpu=true", *flags) as server:
        seen, pids = set(), set(cluster.pids(server.app, "ingress"))
        until(lambda: seen.add(server.client.infer("pid", ONE, "http")["Y"].item()) or seen == pids)
        assert len(pids) == 2 and "died while it loaded" in server.client.index("crash")[0]
        assert all(server.client.infer(f"cold{number}", ONE)["Y"] == 2 for number in range(6))
        assert pool_metrics(server.client, "cold_loads_total", pool="ingress") == [6]


def test_models_that_crash_it_until_serve_gives_up_are_named_and_the_command_ends(repo):
    for number in range(4):
        code = "def initialize(self, args): os._exit(1)\nexecute = None"
        repo.python(f"crash{number}", io(), code, HERE)
    server = cluster.Deployed(repo, "--force-cpu=true")
    try:
        assert server.wait() == 1
        assert "died while it loaded" in server.output and "Serve gave up" in server.output
    finally:
        server.__exit__()


def test_new_settings_fail_no_request(repo):
    repo.each("pid", io(), PID, files=HERE)
    adder(repo, "plus", 1)
    repo.add("plus", None, HERE)
    ports = free_ports()
    args = {"model_repository": str(repo.path), "force_cpu": True, **ports}
    serve.run(build_app(args), name="updated", route_prefix=None)
    try:
        with Traffic(Client(**ports), "pid", 1) as traffic, Traffic(Client(**ports), "plus", 1):
            (before,) = cluster.pids("updated", "ingress")
            serve.run(build_app(args | {"id": "new"}), name="updated", route_prefix=None)
            until(lambda: before not in cluster.pids("updated", "ingress"))
            until(lambda: len(traffic.seen) == 2)
    finally:
        serve.delete("updated")
