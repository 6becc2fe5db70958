"""`manta serve MODEL`, and what a model's own files imply."""

import json
import shutil

import numpy as np
import onnx
import pytest

from serve_app import Server
from serve_app.cli import flags, main
from serve_app.config.settings import Settings
from serve_app.control.placement import ClusterResources, place
from serve_app.core.errors import LoadError
from serve_app.repository.scan import scan
from serve_app.tools.check import command as check
from tests.support.repository import PREAMBLE, ROOT, io

DIGITS = ROOT / "examples/digits/models"
PIXELS = {"pixels": np.zeros((1, 64), np.float32)}


def settings(*arguments):
    return flags.read_flags(main.parse(["serve", *map(str, arguments)]))[0]


@pytest.mark.parametrize(
    ("path", "name"),
    [("digits/1/model.onnx", "model"), ("digits", "digits"), ("", "digits"), ("digits/1/", "1")],
)
def test_a_file_a_folder_or_a_repository(path, name, capsys):
    with Server(model=settings(f"{DIGITS}/{path}").model) as server:
        assert server.infer(name, PIXELS)["probabilities"].shape == (1, 10)
    assert check.run([f"{DIGITS}/{path}"], settings(".")) == 0
    assert capsys.readouterr().out.startswith(f"{name}\n")


def test_a_file_among_others_with_its_weights_beside_it(tmp_path):
    model = onnx.load(DIGITS / "digits/1/model.onnx")
    file = tmp_path / "my net.v2.ONNX"
    onnx.save(model, file, "protobuf", save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "config.pbtxt").write_text("of another model")
    before = sorted(tmp_path.iterdir())
    with Server(model=file) as server:
        assert server.infer("my net.v2", PIXELS)["probabilities"].sum() == pytest.approx(1)
    assert sorted(tmp_path.iterdir()) == before


def test_a_python_file_with_a_config_beside_it(tmp_path):
    code = "import two\nclass TritonPythonModel:\n  def execute(self, requests):\n"
    code += "    return [reply(Y=get(r) * two.TWO) for r in requests]"
    (tmp_path / "double.py").write_text(PREAMBLE + code)
    (tmp_path / "two.py").write_text("TWO = 2")
    (tmp_path / "double.pbtxt").write_text(io())
    with Server(model=tmp_path / "double.py") as server:
        assert server.infer("double", {"X": np.int32([4])})["Y"] == 8


def test_a_changed_file_is_loaded_again(repo, serve, tmp_path):
    file = shutil.copy(DIGITS / "digits/1/model.onnx", tmp_path / "net.onnx")
    client = serve(model=file, model_control_mode="explicit", load_model="*")
    before = client.server.loaded["net", 1]
    (tmp_path / "unrelated").touch()
    client.load("net")
    assert client.server.loaded["net", 1] is before
    shutil.copy(DIGITS / "digits/1/model.onnx", file)
    client.load("net")
    assert client.server.loaded["net", 1] is not before


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("absent.onnx", "does not exist$"),
        (ROOT / "k8s/components/monitoring", "name files"),
        ("org/name-1.5", "write hf://ORG/NAME"),
        (ROOT / "README.md", "no backend takes"),
        ("hf://a/b/c", "not of the form"),
        ("hf://../b", "not of the form"),
    ],
)
def test_what_is_no_model(given, says):
    with pytest.raises(LoadError, match=says):
        scan(settings(given))


def test_a_model_on_the_hub_is_named_by_its_ids_last_part():
    ((id, source),) = scan(settings("HF://org/Net-1.5@refs/pr/2")).items()
    assert (id.name, source.options.source) == ("Net-1.5", "hf://org/Net-1.5@refs/pr/2")
    assert source.config.backend == "huggingface" and not source.warnings


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        ({}, 1),
        ({"gpu_memory_utilization": 0.1}, 0.1),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 4),
    ],
)
def test_a_vllm_model_gets_the_gpus_that_its_engine_asks_for(repo, arguments, gpus):
    config = 'backend: "vllm" instance_group [{ count: 1 kind: KIND_MODEL }]'
    repo.add("m", config, {"1/model.json": json.dumps({"model": "a"} | arguments)})
    for nodes, wanted in (([{"GPU": 8}] * 2, gpus), ([{}], 0)):
        (source,) = scan(settings(repo.path)).values()
        (spec,) = place(source, ClusterResources(nodes, []), settings("."))
        assert spec.num_gpus == wanted and not source.warnings


def test_a_missing_runtime_and_a_backend_of_the_users_with_the_same_name(repo, serve, tmp_path):
    repo.add("m", 'backend: "vllm"' + io(), {"1/model.json": "{}"})
    with pytest.raises(LoadError, match="pip install vllm"):
        serve()
    code = "class TritonPythonModel:\n  def execute(self, r): return [reply(Y=get(r[0]))]"
    (tmp_path / "backends/vllm").mkdir(parents=True)
    (tmp_path / "backends/vllm/model.py").write_text(PREAMBLE + code)
    assert serve(backend_directory=tmp_path / "backends").infer("m", {"X": np.int32([3])})["Y"] == 3


def test_an_option_of_another_backend_is_named(repo):
    repo.each("m", io(), files={"serve.yaml": "task: Text-Classification"})
    (source,) = scan(Settings(model_repository=repo.path)).values()
    assert source.warnings == ["task has no effect: it is for the backend huggingface"]
