import os

import numpy as np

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
