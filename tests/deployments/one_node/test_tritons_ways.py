"""What models and operators are used to from Triton, where Ray's processes could get in the way."""

import contextlib
import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import cluster, habits
from tests.support.client import background, until
from tests.support.environments import NAMED
from tests.support.hub import numpy_1_wheels
from tests.support.pipelines import ensemble, step
from tests.support.repository import Repository, io
from tests.support.telemetry import scrape
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"
X = {"X": np.int32([1])}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("ways") / "models")


@pytest.fixture(scope="module")
def server(repo):
    folder = repo.path.parent
    flags = ["--model-control-mode=explicit", "--model-cache-directory", folder / "cache"]
    flags += [f"--trace-file={folder}/traces.json", "--trace-level=MAX", "--trace-rate=1"]
    server = cluster.Deployed(repo, "--log-file", log := folder / "manta.log", *flags)
    try:
        until(lambda: log.exists() and "Serving HTTP" in log.read_text())
        yield server
    finally:
        server.__exit__()


def test_signals_the_command_line_and_the_files_for_logs_and_traces(repo, server):
    def traced():
        with contextlib.suppress(OSError, ValueError):
            records = json.loads((repo.path.parent / "traces.json").read_text())
            heads = {x["model_name"]: x for x in records if "model_name" in x}
            return heads if heads.keys() >= {"habits", "caller"} else None

    habits.add_model(repo)
    call = "pb.InferenceRequest(model_name='habits', inputs=r.inputs()).exec()"
    repo.each("caller", io(out="BYTES") + CPU, f"(pb.Logger.log_info('called'), {call})[1]")
    for load in [background(server.client.load, name) for name in ("habits", "caller")]:
        load.result()
    server.client.told("caller")
    heads = until(traced)
    assert heads["habits"]["parent_id"] == heads["caller"]["id"]
    habits.check(server.client)
    assert scrape(server.client)("nv_model_load_duration_secs", model="habits") > 0
    lines = (repo.path.parent / "manta.log").read_text().splitlines()
    assert any(line.startswith("[caller] ") and line.endswith("called") for line in lines)


def test_an_environment_with_numpy_1_also_gets_tensors_from_the_object_store(repo, server):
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
    server.client.load("both")
    for size in (3, 3_000_000):
        x = np.arange(size, dtype=np.int32)
        assert np.array_equal(server.client.infer("both", {"X": x})["Y"], x + 1)


def test_a_change_of_num_replicas_leaves_the_running_ones_alone(repo, server, tmp_path):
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

    server.client.load("m")
    apps = cluster.model_apps(server.app)
    with Traffic(server.client, "m", clients=2):
        first = pids(1)
        resize(3)
        assert scrape(server.client)("manta_model_replicas", model="m") == 3
        assert first < (three := pids(3))
        resize(2)
        assert (two := pids(2)) < three
        (tmp_path / "refuse").touch()
        with pytest.raises(InferenceServerException, match="no more"):
            resize(3)
        assert pids(2) == two and cluster.model_apps(server.app) == apps
        (tmp_path / "refuse").unlink()
        resize(3)
        assert two < pids(3) and server.client.index("m") == ["1 READY"]
