"""What models and operators are used to from Triton, where Ray's processes could get in the way."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import cluster, habits
from tests.support.client import until
from tests.support.environments import NAMED
from tests.support.hub import numpy_1_wheels
from tests.support.pipelines import ensemble, step
from tests.support.repository import io
from tests.support.telemetry import scrape
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"
X = {"X": np.int32([1])}


def test_signals_the_command_line_and_the_files_for_logs_and_traces(repo, tmp_path):
    habits.add_model(repo)
    call = "pb.InferenceRequest(model_name='habits', inputs=r.inputs()).exec()"
    repo.each("caller", io(out="BYTES") + CPU, f"(pb.Logger.log_info('called'), {call})[1]")
    log, traces = tmp_path / "manta.log", tmp_path / "traces.json"
    flags = [f"--trace-file={traces}", "--trace-level=MAX", "--trace-rate=1"]
    with cluster.Deployed(repo, *flags) as server:
        server.client.told("caller")
        records = until(lambda: traces.exists() and json.loads(traces.read_text() or "[]"))
        until(lambda: traces.read_text().count("model_name") == 2, 30)
        heads = {x["model_name"]: x for x in json.loads(traces.read_text()) if "model_name" in x}
        assert records and heads["habits"]["parent_id"] == heads["caller"]["id"]
        habits.check(server.client)
        assert scrape(server.client)("nv_model_load_duration_secs", model="habits") > 0
    server = cluster.Deployed(repo, "--log-file", log)
    try:
        until(lambda: log.exists() and "Serving HTTP" in log.read_text())
        server.client.told("caller")
        assert any(
            x.startswith("[caller] ") and x.endswith("called") for x in log.read_text().split("\n")
        )
    finally:
        server.__exit__()


def test_an_environment_with_numpy_1_also_gets_tensors_from_the_object_store(repo, tmp_path):
    wanted = f"--no-index\n--find-links {numpy_1_wheels().as_uri()}\nnumpy==1.26.4\n"
    body = """
        def execute(self, requests):
            assert np.__version__ == "1.26.4"
            x = np.from_dlpack(requests[0].inputs()[0])
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", x + 1)])]
    """
    repo.python("old", io(dims=[-1]) + CPU, body, files=NAMED | {"requirements.txt": wanted})
    repo.each("new", io(dims=[-1]) + CPU)
    steps = step("new", "X", "a"), step("old", "a", "b"), step("new", "b", "Y")
    ensemble(repo, "both", io(dims=[-1]), *steps)
    with cluster.Deployed(repo, "--model-cache-directory", tmp_path) as server:
        for size in (3, 3_000_000):
            x = np.arange(size, dtype=np.int32)
            assert np.array_equal(server.client.infer("both", {"X": x})["Y"], x + 1)


def test_a_change_of_num_replicas_leaves_the_running_ones_alone(repo, tmp_path):
    body = f"""
        def initialize(self, args):
            assert not os.path.exists("{tmp_path}/refuse"), "no more"
        def execute(self, requests):
            return [reply(Y=get(r)) for r in requests]
    """
    folder = repo.python("m", io() + CPU, body)

    def resize(count):
        (folder / "serve.yaml").write_text(f"num_replicas: {count}")
        server.client.load("m")

    def pids(count):
        return until(lambda: len(found := set(cluster.pids(server.app, "m"))) == count and found)

    with (
        cluster.Deployed(repo, "--model-control-mode=explicit", "--load-model=m") as server,
        Traffic(server.client, "m", clients=2),
    ):
        first = pids(1)
        resize(3)
        assert scrape(server.client)("manta_model_replicas") == 3
        assert first < (three := pids(3))
        resize(2)
        assert (two := pids(2)) < three
        (tmp_path / "refuse").touch()
        with pytest.raises(InferenceServerException, match="no more"):
            resize(3)
        assert pids(2) == two and len(cluster.model_apps(server.app)) == 1
        (tmp_path / "refuse").unlink()
        resize(3)
        assert two < pids(3) and server.client.index("m") == ["1 READY"]
