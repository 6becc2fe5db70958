"""The GPU overlay's Serve config, deployed as KubeRay does it.

Nodes a and b each have an ingress. Models run on b, and on c, which has the GPU and joins late.
The tests share the cluster. One of them replaces c, so its number and address are not fixed.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import time
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import manifests
from tests.support.client import Client, Gate, background, given, until
from tests.support.nodes import TUN, Nodes, Wire, needs_namespaces
from tests.support.pipelines import ensemble, step
from tests.support.prometheus import Prometheus, needs_prometheus
from tests.support.repository import Repository, io
from tests.support.telemetry import PARENT, Collector, scrape, statistics
from tests.support.traffic import Traffic

needs_wget = pytest.mark.skipif(not shutil.which("wget"), reason="KubeRay's probe needs wget")
pytestmark = [needs_namespaces, manifests.needs_kustomize, needs_wget]

CPU = "instance_group { kind: KIND_CPU }"
X = {"X": np.int32([1])}
NODE = "int(os.environ['TMPDIR'][-1])"  # The node's number.
ELASTIC = """
autoscaling_config:
  min_replicas: 0
  max_replicas: 3
  target_ongoing_requests: 1
  look_back_period_s: 1
  upscale_delay_s: 0
  downscale_delay_s: 1
"""


def on(resource):
    return {"files": {"serve.yaml": f"ray_actor_options: {{resources: {{{resource}: 1}}}}"}}


class Server(SimpleNamespace):
    def put(self, **args):
        self.config["applications"][0]["args"] |= args
        self.nodes.serve_api("PUT", self.config)

    def status(self):
        found = self.nodes.serve_api("GET", query="?api_type=declarative")["applications"]
        assert set(found) <= {"manta"}
        return found.get("manta", {}).get("status")

    def is_settled(self):
        """It runs, with one replica of on_b, one of on_gpu, and none of another stored model."""
        applications = self.nodes.serve_api("GET")["applications"]
        own = applications.pop("manta", {})
        replicas = [
            (name, replica["state"])
            for details in applications.values()
            for name, deployment in details["deployments"].items()
            for replica in deployment["replicas"]
            if (self.repo.path / name).exists()
        ]
        expected = [("on_b", "RUNNING"), ("on_gpu", "RUNNING")]
        return own.get("status") == "RUNNING" and sorted(replicas) == expected

    def replicas(self, name=""):
        """The ids of those of one deployment, or of every model."""
        return {
            replica["replica_id"]
            for app, details in self.nodes.serve_api("GET")["applications"].items()
            for known, deployment in details["deployments"].items()
            for replica in deployment["replicas"]
            if (known == name if name else app != "manta")
        }

    def probe(self, node):
        return subprocess.run(node.command(*manifests.readiness_probe(8000))).returncode == 0


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    repo, partial = Repository(folder / "models"), Repository(folder / "partial")
    repo.constant("on_b", NODE, CPU, **on("disk"))
    call = "pb.InferenceRequest(model_name='on_b', inputs=r.inputs()).exec()"
    repo.constant("on_gpu", f"({call}, {NODE})[1]", "instance_group { kind: KIND_GPU }")
    ensemble(repo, "both", io(), step("on_b", "X", "t"), step("on_gpu", "t", "Y"))
    busy = (
        "(time.sleep(0.1), reply(Y=np.int32([int(os.environ['TMPDIR'][-1]) << 22 | os.getpid()])))"
    )
    repo.each("elastic", io() + CPU, busy + "[1]", files={"serve.yaml": ELASTIC})
    spread = {"serve.yaml": "{num_replicas: 2, max_replicas_per_node: 1}"}
    code = repo.gated("pair", CPU, files=spread) / "1/model.py"
    code.write_text(code.read_text().replace("os.getpid()", NODE))
    note = f"print(get(r).item(), file=open('{folder}/runs', 'a'), flush=True) or time.sleep(0.02)"
    repo.each("once", io() + CPU, f"{note} or reply(Y=np.int32([{NODE}]))", files=spread)
    on_c = {"serve.yaml": "ray_actor_options: {resources: {small_disk: 1}}"}
    repo.each("hog", io(dims=[-1]) + CPU, "reply(Y=np.ones(get(r)[0], np.int32))", files=on_c)
    repo.each("first", io(dims=[-1]) + CPU, "reply(Y=get(r)[:1])", **on("disk"))
    steps = (step("hog", "X", "t"), step("first", "t", "Y"))
    ensemble(repo, "hog_then_first", io(dims=[-1]), *steps)
    partial.constant("unseen", 1, CPU, **on("disk"))
    partial.add("unseen", None, {"1/weights": bytes(20 * 2**20)})
    with Nodes() as nodes, contextlib.ExitStack() as stack:
        head, b, c = (nodes.add() for _ in range(3))
        b.run("mount", "-t", "tmpfs", "empty", partial.path)
        resources = manifests.ingress_resources("gpu")
        for_head, for_b = (manifests.start_flags("gpu", group) for group in ("head", "ingress"))
        nodes.start_ray(head, *for_head, f"--resources={json.dumps(resources)}")
        nodes.start_ray(b, *for_b, f"--resources={json.dumps(resources | {'disk': 3})}")
        server = Server(nodes=nodes, b=b, config=manifests.serve_config("gpu"), repo=repo)
        server.at_a, server.at_b = (Client(8000, 8001, 8002, node.address) for node in (head, b))
        server.collector = stack.enter_context(Collector(nodes.own_address))
        server.put(
            model_repository=[str(repo.path), str(partial.path)],
            model_control_mode="explicit",
            load_model=["both", "elastic"],
            trace_config=server.collector.config,
            ingress_replicas=2,
            ingress_drain_secs=2,
        )
        until(lambda: server.replicas("on_gpu") and server.replicas("on_b"))
        time.sleep(2)
        server.before_the_gpu = {"status": server.status(), "passes the probe": server.probe(b)}
        start_c(server, c)
        until(server.is_settled)
        yield server


@pytest.fixture
def server(cluster):
    """The cluster with the application running, whatever the last test did to it."""
    if cluster.status() is None:
        cluster.put()
    until(cluster.is_settled)
    return cluster


def y(client, model):
    return client.infer(model, X)["Y"].item()


@contextlib.contextmanager
def uploaded(server, name, more_files=()):
    """A copy of on_b that is in no repository."""
    config = json.dumps(server.at_a.call("/v2/models/on_b/config")[1] | {"name": name})
    folder = server.repo.path / "on_b"
    files = {f"file:{path}": (folder / path).read_bytes() for path in ("1/model.py", "serve.yaml")}
    server.at_a.load(name, config=config, files=files | dict(more_files))
    try:
        yield
    finally:
        server.at_a.unload(name)


def start_c(server, node):
    """Its store has next to no disk to spill to."""
    (disk := node.folder / "disk").mkdir()
    node.run("mount", "-t", "tmpfs", "-o", "size=20m", "small", disk)
    flags = ["--num-gpus=1", '--resources={"small_disk": 1}', f"--object-spilling-directory={disk}"]
    server.nodes.start_ray(node, *flags)
    server.c = node


def test_it_runs_only_once_the_gpu_has_come(server):
    assert server.before_the_gpu == {"status": "DEPLOYING", "passes the probe": False}
    assert server.at_b.is_ready() and server.at_a.is_ready()
    assert server.probe(server.b)


def test_the_manifests_own_probes_pass_with_no_token(server):
    for group, node in (("ingress", server.b), ("cpu", server.c), ("gpu", server.c)):
        for port, path in manifests.probe_urls("gpu", group).values():
            assert Client(port, None, host=node.address).raw(path)[0].status == 200


def test_models_are_where_their_resources_are(server):
    for client in (server.at_b, server.at_a):
        assert [y(client, "on_b"), y(client, "on_gpu")] == [server.b.number, server.c.number]


def test_one_trace_crosses_the_nodes(server):
    server.at_a.call("/v2/trace/setting", {"trace_level": ["TIMESTAMPS"], "trace_rate": "0"})
    server.at_b.infer("both", X, headers=PARENT)
    models = ("both/on_b", "both/on_gpu", "both/on_gpu/on_b")
    spans = [model + end for model in models for end in ("", "/compute", "/queue")]
    assert server.collector.paths(10) == ["both", *sorted(spans)]


@needs_prometheus
def test_ten_thousand_requests_count_as_ten_thousand(server, tmp_path):
    clients = (server.at_a, server.at_b)
    earlier = statistics(server.at_a, "on_b")
    before = earlier["inference_count"]

    def send(client, count):
        request = json.dumps({"inputs": [given("X", "INT32", [1], [1])]})
        with contextlib.closing(HTTPConnection(client.host, 8000, timeout=60)) as connection:
            for _ in range(count):
                connection.request("POST", "/v2/models/on_b/infer", request)
                assert b"outputs" in connection.getresponse().read()

    with Prometheus(tmp_path, [f"{client.host}:8002" for client in clients]) as prometheus:
        for call in [background(send, client, 250) for client in clients * 20]:
            call.result()
        prometheus.wait_for_scrapes()
        total = prometheus.by("model", "sum by (model) (nv_inference_request_success)")
    assert total["on_b"] == before + 10_000
    for client in clients:
        stats = statistics(client, "on_b")
        for count in ("inference_count", "execution_count"):
            assert stats[count] == earlier[count] + 10_000
    shares = [scrape(client) for client in clients]
    counts = [share("nv_inference_request_success", model="on_b") for share in shares]
    assert sum(counts) == before + 10_000 and min(counts) >= 5000
    assert any(share("nv_cpu_memory_total_bytes", node=server.c.address) for share in shares)


def test_a_model_goes_from_zero_to_three_replicas_and_back(server):
    client = server.at_b
    for _ in range(10):
        for path in (
            "/v2/health/ready",
            *(f"/v2/models/elastic{x}" for x in ("", "/ready", "/config")),
        ):
            assert client.is_ready(path)
        time.sleep(0.1)
    assert not server.replicas("elastic") and client.index("elastic") == ["1 READY"]
    y(client, "elastic")
    assert len(server.replicas("elastic")) == 1
    with Traffic(server.at_a, "elastic", 1, ("grpc",)):
        with Traffic(client, "elastic") as traffic:
            until(lambda: len(traffic.seen) == 3)
        until(lambda: len(server.replicas("elastic")) == 1)
    until(lambda: not server.replicas("elastic"))


def test_every_ingress_has_a_load_when_it_returns_and_uses_a_remote_replica(server, tmp_path):
    server.at_b.load("pair")
    gates = [Gate(tmp_path / name) for name in "ab"]
    assert server.at_a.infer("pair", Gate.OPEN)
    (local,) = {server.at_b.infer("pair", Gate.OPEN)["Y"][0, 0] for _ in range(5)}
    held = [gate.enter(server.at_b, "pair") for gate in gates]
    assert all(gate.reached for gate in gates)
    for gate in gates:
        gate.open()
    assert local == server.b.number
    assert [answer.result()["Y"][0, 0] for answer in held] == [local, server.c.number]
    server.at_a.unload("pair")
    assert not server.at_b.is_ready("/v2/models/pair/ready")
    until(lambda: not server.replicas("pair"))


def test_a_node_that_lacks_the_repository_is_named_but_can_have_an_upload(server):
    with pytest.raises(InferenceServerException, match=f"not exist on node {server.b.address}"):
        server.at_a.load("unseen")
    server.at_a.unload("unseen")
    with uploaded(server, "heavy", {"file:1/weights": bytes(20 * 2**20)}):
        assert y(server.at_b, "heavy") == server.b.number
        assert [file.stat().st_size for file in server.b.folder.rglob("weights")] == [20 * 2**20]
    until(lambda: not server.replicas("heavy"))


@pytest.fixture
def sent(server):
    with uploaded(server, "sent"):
        yield


def test_new_args_fail_no_request_and_unload_no_model(server, sent):
    models, ingress = server.replicas(), server.replicas("ingress")
    server.put()  # As after KubeRay's operator restarts.
    until(lambda: server.status() == "RUNNING")
    assert server.replicas("ingress") == ingress
    before = statistics(server.at_a, "sent")["inference_count"]
    with Traffic(server.at_b, "on_gpu", 1), Traffic(server.at_a, "sent", 1) as traffic:
        server.put(id="renamed", log_info=False)
        until(lambda: len(now := server.replicas("ingress")) == 2 and not now & ingress)
    assert server.at_b.call("/v2")[1]["name"] == server.at_a.call("/v2")[1]["name"] == "renamed"
    assert server.replicas() == models
    assert statistics(server.at_b, "sent")["inference_count"] == before + traffic.count
    # Its replica must not wait for the old ingress on the other node to hang up.
    server.at_a.unload("sent")
    until(lambda: not server.replicas("sent"), 60)


@pytest.fixture
def load(server):
    """Loads a model until the test is over."""
    with contextlib.ExitStack() as stack:

        def load(name):
            stack.callback(server.at_b.unload, name, unload_dependents=True)
            server.at_b.load(name)

        yield load


def test_a_full_store_fails_only_what_does_not_fit(server, load):
    def hog(count):
        return background(server.at_b.infer, "hog_then_first", {"X": np.int32([count])}, "http")

    load("hog_then_first")
    with Traffic(server.at_a, "on_gpu", 1):
        cause = str(hog(60_000_000).exception())
        assert "[503]" in cause and "/tmp" not in cause
        until(lambda: hog(5_000_000).exception() is None)


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_node_is_cut_off_and_returns(server):
    with Traffic(server.at_a, "on_b", 1), Traffic(server.at_b, "on_gpu", 1), server.c.cut_off():
        time.sleep(4)


@pytest.mark.skipif(not os.path.exists(TUN), reason=f"needs {TUN}")
def test_no_request_fails_or_runs_twice_through_delay_loss_and_a_partition(server, load):
    numbers, answers, is_over = itertools.count(), {}, False

    def ask():
        while not is_over:
            number = next(numbers)
            answers[number] = server.at_b.infer("once", {"X": np.int32([number])})["Y"].item()

    def until_more_from(node):
        before = list(answers.values()).count(node.number)
        until(lambda: list(answers.values()).count(node.number) > before + 30)

    load("once")
    clients = [background(ask) for _ in range(16)]
    try:
        with Wire(server.b, server.c) as wire:
            wire.delay_s, wire.loss = 0.02, 0.05
            until_more_from(server.c)
            wire.loss = 1
            time.sleep(7)  # Past the time after which each end asks Ray about the other.
            wire.loss = 0.05
            until_more_from(server.c)
    finally:
        is_over = True
    assert [each.exception() for each in clients] == [None] * 16
    runs = (server.repo.path.parent / "runs").read_text().split()
    assert sorted(map(int, runs)) == sorted(answers)


def test_a_node_dies_and_another_takes_its_place(server):
    with Traffic(server.at_a, "on_b", 1), Traffic(server.at_b, "on_gpu", 1, ("grpc",)) as traffic:
        server.c.end()
        start_c(server, server.nodes.add())
        until(lambda: traffic.errors)
        until(lambda: server.c.number in traffic.seen)
        # The second is what a request gets once it has waited a minute, as on a slow machine.
        assert all(re.search("died|waited too long", each) for each in traffic.errors)
        traffic.forgive()


def test_removing_the_application_fails_the_probe_and_removes_the_models(server):
    removed = background(server.nodes.serve_api, "PUT", server.config | {"applications": []})
    until(lambda: server.at_b.raw("/-/healthz")[0].status == 503)
    assert not server.probe(server.b) and y(server.at_b, "on_b") == server.b.number
    removed.result()
    until(lambda: not server.nodes.serve_api("GET")["applications"])
