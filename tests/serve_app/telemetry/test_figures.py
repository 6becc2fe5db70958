"""Statistics and Prometheus metrics."""

import socket
import time

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from serve_app.telemetry.machine import own_gpu
from tests.support import pipelines
from tests.support.client import Client, Gate, background, free_ports, until
from tests.support.pipelines import ensemble, step, stream
from tests.support.repository import Repository, io
from tests.support.telemetry import scrape, statistics

X = {"X": np.int32([1])}
MS = 10**6


def counts(stats):
    return {name: each["count"] for name, each in stats["inference_stats"].items() if each["count"]}


def test_requests_rows_batches_and_the_queue(repo, serve, tmp_path):
    repo.gated(more="dynamic_batching {}")
    client, gate, began = serve(), Gate(tmp_path / "gate"), time.time()
    assert scrape(client)("nv_inference_request_success", model="gated", version="1") == 0
    calls = [gate.enter(client)]
    calls += [background(client.infer, "gated", Gate.OPEN) for _ in range(3)]
    until(lambda: scrape(client)("nv_inference_pending_request_count", model="gated") == 3)
    time.sleep(0.05)
    gate.open()
    for call in calls:
        call.result()

    stats, metric = statistics(client, "gated"), scrape(client)
    assert (stats["inference_count"], stats["execution_count"]) == (4, 2)
    assert [(b["batch_size"], b["compute_infer"]["count"]) for b in stats["batch_stats"]] == [
        (1, 1),
        (3, 1),
    ]
    ns = {name: each["ns"] for name, each in stats["inference_stats"].items()}
    assert ns["queue"] > 150 * MS and ns["compute_infer"] > 50 * MS
    assert min(ns["compute_input"], ns["compute_output"]) > 0
    assert ns["success"] > sum(ns[name] for name in ns if name != "success")
    assert began * 1000 <= stats["last_inference"] <= time.time() * 1000
    assert [
        metric(f"nv_inference_{name}") for name in ("count", "exec_count", "pending_request_count")
    ] == [4, 2, 0]
    assert metric("nv_inference_queue_duration_us") == pytest.approx(ns["queue"] / 1000, abs=1)
    assert metric("manta_request_duration_seconds_bucket", le="0.04") == 0
    assert metric("manta_request_duration_seconds_bucket", le="+Inf") == 4
    assert metric("manta_model_replicas", model="gated") == metric("manta_ingress_replicas") == 1
    assert "# TYPE nv_inference_count counter\nnv_inference_count{" in metric.text
    with client.triton("grpc") as triton:
        (over_grpc,) = triton.get_inference_statistics("gated", "1").model_stats
    assert (
        over_grpc.inference_stats.queue.ns == ns["queue"]
        and over_grpc.batch_stats[1].batch_size == 3
    )


def test_rows_of_a_model_that_does_not_batch_dynamically(repo, serve):
    repo.each("m", "max_batch_size: 8" + io())
    repo.each("flat", io(dims=[-1]))
    client = serve()
    client.infer("m", {"X": np.zeros((5, 1), np.int32)})
    client.infer("flat", {"X": np.zeros(5, np.int32)})
    for model, rows in (("m", 5), ("flat", 1)):
        stats = statistics(client, model)
        assert stats["inference_count"] == stats["batch_stats"][0]["batch_size"] == rows


def test_failures_by_reason(repo, serve, tmp_path):
    repo.gated(more="dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    repo.each("raises", io(), "1 / 0")
    ensemble(repo, "e", io(), step("raises", "X", "Y"))
    client, gate = serve(), Gate(tmp_path / "gate")
    held = gate.enter(client)
    cancelled = background(client.infer, "gated", Gate.OPEN, client_timeout=1)
    until(lambda: client.server.queued("gated"))
    assert background(client.infer, "gated", Gate.OPEN).exception() and cancelled.exception()
    assert background(client.infer, "e", X).exception()
    until(lambda: not client.server.queued("gated"))
    gate.open()
    held.result()
    metric = scrape(client)
    for model, reason in (
        ("gated", "REJECTED"),
        ("gated", "CANCELED"),
        ("raises", "BACKEND"),
        ("e", "OTHER"),
    ):
        assert metric("nv_inference_request_failure", model=model, reason=reason) == 1
    assert metric("nv_inference_request_failure") == 4
    assert counts(statistics(client, "raises")) == {"fail": 1}


def test_an_ensemble_and_a_call_count_for_each_model_on_the_way(repo, serve):
    repo.each("slow", io(), "(time.sleep(0.02), reply(Y=get(r)))[1]")
    pipelines.relay(repo, "relay", "slow", io())
    ensemble(repo, "e", io(), step("slow", "X", "t"), step("relay", "t", "Y"))
    client = serve()
    client.infer("e", X)
    everything = {each["name"]: each for each in client.call("/v2/models/stats")[1]["model_stats"]}
    assert {name: it["execution_count"] for name, it in everything.items()} == {
        "e": 1,
        "relay": 1,
        "slow": 2,
    }
    assert everything["e"]["inference_stats"]["compute_infer"]["ns"] > 40 * MS


def test_a_stream_counts_once(repo, serve):
    pipelines.counter(repo)
    family = 'metric_identifier { family: "nv_inference_first_response_histogram_ms" }'
    with (repo.path / "count/config.pbtxt").open("a") as config:
        options = "histogram_options { buckets: 60000 }"
        config.write(f"model_metrics {{ metric_control {{ {family} {options} }} }}")
    client = serve(metrics_config="histogram_latencies=true")
    stream(client, "count", [({"X": np.int32([n])}, {}) for n in (3, -2)])
    found = counts(statistics(client, "count"))
    assert (found["success"], found["fail"]) == (1, 1)
    assert scrape(client)("nv_inference_first_response_histogram_ms_bucket", le="60000") == 2


def test_which_models_and_across_a_reload(repo, serve):
    repo.constant("m", 1, "version_policy { all {} }", versions=(1, 2))
    client = serve(model_control_mode="explicit", load_model="m")
    client.infer("m", X)
    repo.constant("m", 2, "version_policy { all {} }", versions=(1, 2))
    client.load("m")
    client.infer("m", X)
    for path, expected in (("", [0, 2]), ("/versions/1", [0])):
        found = client.call(f"/v2/models/m{path}/stats")[1]["model_stats"]
        assert [each["inference_count"] for each in found] == expected
    assert client.call("/v2/models/m/versions/3/stats")[0] == 404
    with client.triton("grpc") as triton, pytest.raises(InferenceServerException, match="unknown"):
        triton.get_inference_statistics("nobody")
    client.unload("m")
    assert scrape(client)("nv_inference_count") is None


def test_labels_stay_text(repo, serve, tmp_path):
    other = Repository(tmp_path / 'o"\\ther')
    other.constant('a"b\\c', 1, r'metric_tags { key: "a team" value: "x\ny" }')
    client = serve(model_repository=[repo.path, other.path], model_namespacing=True)
    client.infer('a"b\\c', X)
    labels = {"model": 'a"b\\c', "namespace": str(other.path), "_a_team": "x\ny"}
    assert scrape(client)("nv_inference_count", **labels) == 1


def test_a_models_own_metrics(repo, serve):
    body = """
        def initialize(self, args):
            family = lambda name, kind: pb.MetricFamily(name, "two\\\\nlines", kind)
            self.seen = family("seen", pb.MetricFamily.COUNTER).Metric({"by": args["model_name"]})
            self.level = family("level", pb.MetricFamily.GAUGE).Metric()
            self.sizes = family("sizes", pb.MetricFamily.HISTOGRAM).Metric({}, buckets=[1, 5])
            misnamed = lambda: family("a b", pb.MetricFamily.GAUGE)
            for wrong in (misnamed, lambda: self.seen.increment(-1)):
                try:
                    wrong()
                except pb.TritonModelException:
                    continue
                raise AssertionError
        def execute(self, requests):
            x = get(requests[0]).item()
            self.seen.increment(x), self.level.set(-x), self.sizes.observe(x)
            return [reply(Y=np.int32([self.seen.value()]))]
    """
    repo.python("m", io(), body)
    client = serve()
    assert [client.infer("m", {"X": np.int32([x])})["Y"] for x in (1, 3, 9)] == [1, 4, 13]
    metric = scrape(client)
    assert (metric("seen", by="m"), metric("level"), metric("sizes_sum")) == (13, -9, 13)
    assert [metric("sizes_bucket", le=le) for le in ("1", "5", "+Inf")] == [1, 2, 3]


def test_the_machine_and_the_switches(repo, serve):
    repo.constant("m", 1)
    metric = scrape(serve())
    assert metric("nv_cpu_memory_total_bytes") == psutil.virtual_memory().total
    assert 0 <= metric("nv_cpu_utilization") <= 1
    metric = scrape(serve(allow_cpu_metrics=False, metrics_config={"counter_latencies": False}))
    assert metric("nv_cpu_utilization") is metric("nv_inference_queue_duration_us") is None
    with pytest.raises(ConnectionRefusedError):
        scrape(serve(allow_metrics=False))


def test_the_metrics_port(repo, serve):
    client = serve()
    metrics = Client(client.metrics_port, None)
    assert metrics.raw("/-/healthz")[1] == b"success"
    assert [metrics.raw(*call)[0].status for call in (["/v2"], ["/metrics", b""])] == [404, 405]
    ports = free_ports()
    with (
        socket.create_server(("127.0.0.1", ports["metrics_port"])),
        pytest.raises(LoadError, match="--metrics-port"),
    ):
        serve(ports=ports)


@pytest.mark.gpu
@pytest.mark.skipif(not own_gpu(), reason="needs a GPU")
def test_a_gpu_has_its_metrics_and_labels_its_models(repo, serve):
    repo.constant("m", 1)
    client = serve(kind="GPU")
    client.infer("m", X)
    (uuid,) = {key.gpu for key in client.server.host.recorder.model_counters}
    metric = scrape(client)
    assert uuid.startswith("GPU-") and metric("nv_inference_count", gpu_uuid=uuid) == 1
    assert metric("nv_gpu_memory_total_bytes", gpu_uuid=uuid) > 2**30
