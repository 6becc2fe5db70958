"""Between two loads a version gives one answer, whatever happens to its files."""

import json
import shutil

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app import Server
from serve_app.repository import pinning
from tests.support import own_backends
from tests.support.amd import TOML
from tests.support.edits import EDITED, WEIGHTS, X, edit, librarys, save, served
from tests.support.local import run
from tests.support.openvino import needs_openvino
from tests.support.pools import ON_DEMAND, ONE, adder, pool_metrics
from tests.support.repository import io

EXPLICIT = {"model_control_mode": "explicit", "load_model": "*"}
ONE_AT_A_TIME = {"model_defaults": ON_DEMAND, "pools": {"main": {"max_resident_bytes": 1}}}
AMD = TOML.replace("double", "m").replace("[2, 3]", "[1, 3]")
CONFIG = io("FP32", [1, 3]).replace('"X"', '"x"').replace('"Y"', '"y"')


def lay_out(kind, repo, megabytes):
    """A model `m`. Gives its file, the file that has its weights, and the settings that find it."""
    outside, settings = repo.path.parent / "outside", {}
    external = {"location": "tensors.bin"} if "external" in kind else {}
    if kind.startswith("triton"):
        file = save(repo.add("m", CONFIG) / "1/model.onnx", megabytes, **external)
    elif kind.startswith("amd"):
        within = "m/" if kind == "amd nested" else ""
        folder = repo.add("m", None, {f"{within}config.toml": AMD})
        file = save(folder / within / "1/net.onnx", megabytes)
    elif kind.startswith("ovms"):
        file = save(outside / "base/1/net.onnx", megabytes)
        entry = {"name": "m", "base_path": str(file if kind == "ovms file" else file.parents[1])}
        settings["ovms_config"] = outside / "config.json"
        settings["ovms_config"].write_text(json.dumps({"model_config_list": [{"config": entry}]}))
        settings["repository_poll_secs"] = 0
    elif kind.startswith("file"):
        file = save(outside / "m.onnx", megabytes, **external)
        settings["model"] = str(file)
    else:
        file = save(outside / "m/model.onnx", megabytes)
        settings["model"] = str(file.parent)
    return file, file.with_name(external.get("location", file.name)), settings


def evict(client):
    before = pool_metrics(client, "evictions_total")
    client.infer("other", ONE)
    assert pool_metrics(client, "evictions_total") > before


KINDS = [
    *("triton", "triton external", "amd", "amd nested", "file", "file external", "loose folder"),
    *(pytest.param(kind, marks=needs_openvino) for kind in ("ovms", "ovms file")),
]


@pytest.mark.parametrize("kind", KINDS)
def test_an_evicted_model_comes_back_as_loaded_and_a_load_takes_up_the_edit(repo, serve, kind):
    file, weights, settings = lay_out(kind, repo, megabytes=1)
    adder(repo, "other", 1)
    loaded, client = librarys(file), serve(**settings, **EXPLICIT, **ONE_AT_A_TIME)
    assert served(client, "m") == loaded
    edit(weights)
    assert served(client, "m") == loaded  # The runtime maps external data.
    evict(client)
    assert served(client, "m") == loaded
    client.load("m")
    assert served(client, "m") == librarys(file) != loaded


def test_a_small_model_that_was_never_asked_for_outlasts_its_folder(repo, serve):
    file, _, _ = lay_out("triton", repo, megabytes=0)
    loaded, client = librarys(file), serve(model_defaults=ON_DEMAND)
    shutil.rmtree(repo.path / "m")
    assert served(client, "m") == loaded


@pytest.mark.parametrize("hashed_bytes", [2**30, 0])
def test_a_large_one_is_refused_until_it_is_loaded_again(repo, serve, monkeypatch, hashed_bytes):
    monkeypatch.setattr(pinning, "_HASHED_ON_DEMAND_BYTES", hashed_bytes)
    file, _, _ = lay_out("triton", repo, megabytes=20)
    client = serve(model_defaults=ON_DEMAND, **EXPLICIT)
    edit(file)
    with pytest.raises(InferenceServerException, match=r"onnx' has changed.*load the model again"):
        served(client, "m")
    client.load("m")
    assert served(client, "m") == librarys(file)


def test_a_load_of_unchanged_files_starts_nothing(repo, serve):
    lay_out("triton", repo, megabytes=1)
    client = serve(**EXPLICIT)
    before = client.server.loaded["m", 1]
    client.load("m")
    assert client.server.loaded["m", 1] is before


def test_a_start_up_that_is_tried_again_leaves_what_it_has_loaded(repo, serve):
    file, _, _ = lay_out("triton", repo, megabytes=0)
    repo.add("other", io(), {"1/model.onnx": "no model"})
    loaded, client = librarys(file), serve(exit_on_error=False)
    edit(file)
    adder(repo, "other", 1)
    run(client.server.host.controller.start_up())
    assert served(client, "m") == loaded
    assert client.infer("other", ONE)["Y"] == 2


@needs_openvino
def test_ovms_mapping_is_the_one_that_was_loaded(repo, serve):
    file, _, settings = lay_out("ovms", repo, megabytes=0)
    client = serve(**settings, model_defaults=ON_DEMAND)
    file.with_name("mapping_config.json").write_text('{"outputs": {"y": "renamed"}}')
    assert served(client, "m") == librarys(file)


LAZY = """
    def execute(self, requests):
        import late
        weights = np.fromfile(os.path.join(os.path.dirname(__file__), "weights.bin"), np.float32)
        return [reply(y=get(r, "x") * weights * late.FACTOR) for r in requests]
"""


@pytest.mark.parametrize("is_one_file", [False, True])
def test_a_python_model_reads_and_imports_late_what_was_loaded(repo, is_one_file):
    files = {"1/late.py": "FACTOR = 1", "1/weights.bin": WEIGHTS.tobytes()}
    folder, name, settings = repo.python("m", CONFIG, LAZY, files) / "1", "m", {}
    if is_one_file:
        (folder / "model.pbtxt").write_text(CONFIG)
        name, settings = "model", {"model": str(folder / "model.py")}
    with Server(repo.path, force_cpu=True, **settings) as server:
        edit(folder / "weights.bin")
        (folder / "late.py").write_text("FACTOR = 2")
        assert server.infer(name, X)["y"].tolist() == [WEIGHTS.tolist()]


def test_without_a_copy_a_model_reads_its_folder(repo, serve):
    files = {"1/late.py": "FACTOR = 1", "1/weights.bin": WEIGHTS.tobytes()}
    folder = repo.python("m", CONFIG, LAZY, files | {"serve.yaml": "copy_files: false"})
    client = serve()
    edit(folder / "1/weights.bin")
    assert served(client, "m") == [EDITED.tolist()]


@pytest.mark.parametrize("path", ["1/n", "../.common/n", "../other/1/n", "../../project/n"])
def test_a_python_model_still_reaches_what_lies_around_its_folder(repo, serve, path):
    answer = f"reply(Y=np.int32([open(self.args['model_repository'] + '/{path}').read()]))"
    folder = repo.each("m", io(), answer, versions=(1, 2))
    adder(repo, "other", 1)
    (folder / path).parent.mkdir(exist_ok=True)
    (folder / path).write_text("7")
    assert serve().infer("m", ONE)["Y"] == 7


def test_a_custom_backend_is_the_one_that_was_loaded(repo, tmp_path):
    backends = own_backends.add_backend(tmp_path / "backends")
    own_backends.add_model(repo, "m", 3, io())
    settings = {"backend_directory": backends, "model_defaults": ON_DEMAND, **EXPLICIT}
    with Server(repo.path, force_cpu=True, **settings) as server:
        (backends / "scale/scaling.py").write_text("def times(x, factor): return x + factor")
        assert server.infer("m", {"X": np.int32([2])})["Y"] == 6
        server.load("m")
        assert server.infer("m", {"X": np.int32([2])})["Y"] == 5


def test_an_upload_outlasts_an_edit_of_its_copy(repo, serve, tmp_path):
    file = save(tmp_path / "net.onnx")
    adder(repo, "other", 1)
    client = serve(model_cache_directory=tmp_path / "cache", **EXPLICIT, **ONE_AT_A_TIME)
    client.load("m", config="{}", files={"file:1/model.onnx": file.read_bytes()})
    assert served(client, "m") == librarys(file)
    evict(client)
    edit(*tmp_path.glob("cache/*/*/files/m/1/model.onnx"))
    assert served(client, "m") == librarys(file)
