import os
import signal

import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from serve_app.telemetry.machine import own_gpu
from tests.support import cluster
from tests.support.client import background, until
from tests.support.repository import io

X = {"X": np.int32([1])}
WHERE = """reply(Y=text([self.args["model_instance_kind"], os.environ.get("CUDA_VISIBLE_DEVICES"),
    os.environ.get("OMP_NUM_THREADS"), self.args["model_instance_name"], time.sleep(0.2)]))"""


def test_placement_on_logical_gpus(repo):
    config = io(out="BYTES")
    whole = {"serve.yaml": "ray_actor_options: {num_gpus: 1, num_cpus: 1}"}
    repo.each("whole", config, WHERE, files=whole)
    repo.each("shared", config, WHERE)
    repo.each("mixed", config + "instance_group [{ kind: KIND_CPU }, { kind: KIND_MODEL }]", WHERE)
    repo.each("absent", config + "instance_group { kind: KIND_GPU gpus: 7 }", WHERE)
    with cluster.Deployed(repo, "--exit-on-error=false") as server:

        def replicas(model, count):
            seen = set()
            ask = lambda: [background(server.client.told, model) for _ in range(count)]  # noqa: E731
            until(lambda: seen.update(tuple(c.result()[:4]) for c in ask()) or len(seen) >= count)
            return seen

        def gpus_asked(model):
            found = cluster.deployments(server.app, model)
            return sorted(d["deployment_config"]["ray_actor_options"]["num_gpus"] for d in found)

        ((kind, taken, threads, _),) = replicas("whole", 1)
        assert (kind, threads) == ("GPU", "1")
        rest = sorted({"0", "1", "2"} - {taken})
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))
        assert replicas("shared", 2) == {("GPU", gpu, threads, "shared_0") for gpu in rest}
        assert {seen[:2] for seen in replicas("mixed", 2)} == {
            ("CPU", None),
            ("MODEL", ",".join(rest)),
        }
        assert [gpus_asked(m) for m in ("whole", "shared", "mixed")] == [[1], [0.01], [0, 0.01]]
        assert "asks for GPU 7" in server.output
    assert not cluster.model_apps(server.app)


def test_gpus_stay_right_through_later_loads_and_deaths(repo):
    config, where = (
        io(out="BYTES"),
        'reply(Y=text([os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()]))',
    )
    repo.each("shared", config + "instance_group { kind: KIND_GPU gpus: [1, 2] }", where)
    for name in ("whole", "one_more"):
        repo.each(name, config, where, files={"serve.yaml": "ray_actor_options: {num_gpus: 1}"})
    spec = (TensorProto.INT32, [1])
    repo.onnx("auto", [helper.make_node("Neg", ["X"], ["Y"])], {"X": spec}, {"Y": spec})
    with cluster.Deployed(repo, "--model-control-mode=explicit", "--load-model=shared") as server:
        client = server.client
        client.load("whole")
        assert client.told("whole")[0] == "0"
        with pytest.raises(InferenceServerException, match="the shared ones run shared"):
            client.load("one_more")

        def gpus():
            pids = cluster.pids(server.app, "shared")
            seen = dict(c.result() for c in [background(client.told, "shared") for _ in range(16)])
            return len(seen) == 2 and set(seen.values()) == set(pids) and seen

        killed = until(gpus)["1"]
        os.kill(killed, signal.SIGKILL)
        until(lambda: len(set(cluster.pids(server.app, "shared")) - {killed}) == 2)
        assert until(gpus, 60).keys() == {"1", "2"}
        if not own_gpu():  # These GPUs are only logical, so the runtime cannot start on them.
            client.load("auto")
            assert client.infer("auto", X)["Y"] == -1
            assert (
                client.call("/v2/models/auto/config")[1]["instance_group"][0]["kind"] == "KIND_CPU"
            )
            until(lambda: "auto runs on the CPU" in server.output, 30)


def test_broken_models_do_not_stop_the_others(repo):
    cpu = io() + "instance_group { kind: KIND_CPU }"
    chatty = "(print('printed'), pb.Logger.log_warn('logged'), reply(Y=get(r)))[2]"
    repo.each("good #1", cpu, chatty)
    repo.each("typo", "\nmax_batch: 1")
    repo.python("raises", cpu, "execute = 1\ndef initialize(self, args): 1 / 0")
    repo.python("crashes", cpu, "os._exit(1)")
    with cluster.Deployed(repo, "--exit-on-error=false") as server:
        rows = {
            line.split("  ")[1]: line for line in server.output.splitlines() if line[:2] == "  "
        }
        assert rows["good #1"].endswith("READY")
        assert "typo/config.pbtxt:2" in rows["typo"]
        assert "model.py:21: ZeroDivisionError" in rows["raises"]
        assert "died while loading" in rows["crashes"]
        assert all(server.client.infer("good #1", X, "http")["Y"] == 1 for _ in range(20))
        assert not server.client.is_ready() and server.client.is_ready("/v2/health/live")
        until(lambda: "[good__1] printed" in server.output and "WARNING logged" in server.output)
        until(lambda: len(cluster.model_apps(server.app)) == 1)
