import re
import subprocess
import sys

import pytest

from serve_app.backends import BACKENDS
from serve_app.cli import flags
from serve_app.cli.main import parse
from serve_app.telemetry.machine import own_gpu
from serve_app.tools.check import command as check
from tests.support import habits, pipelines
from tests.support.amd import TOML, add_double
from tests.support.environments import NAMED, wheel
from tests.support.openvino import Ovms, save_onnx
from tests.support.own_backends import add_backend, add_model
from tests.support.pipelines import ensemble, step
from tests.support.repository import LFS_POINTER, ROOT, SHARED, io, tensor

needs_configs = pytest.mark.skipif(not SHARED.exists(), reason="the public configs are absent")


@pytest.fixture
def run(capsys):
    def checked(*arguments):
        given = parse(["check", *map(str, arguments)])
        given.model_repository = "."
        return check.run(
            given.paths, flags.read_flags(given)[0], given.load
        ), capsys.readouterr().out

    return checked


def test_the_command_imports_no_ray():
    code = "import sys; sys.modules['ray'] = None; from deployments.cli.entry import main; main()"
    command = [sys.executable, "-c", code, "check", ROOT / "examples/digits/models"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("1 model, 0 errors, 0 warnings\n")


def test_what_each_model_would_ask(repo, run):
    options = """
        autoscaling_config: {min_replicas: 0, max_replicas: 3}
        ray_actor_options: {num_gpus: 1, resources: {disk: 2}}
    """
    repo.constant("elastic", 1, files={"serve.yaml": options})
    repo.constant("auto", 1, "instance_group { count: 2 rate_limiter {} }")
    repo.add("threads", "instance_group { kind: KIND_CPU count: 4 }", {"3/model.onnx": ""})
    ensemble(repo, "e", io(), step("auto", "X", "Y"))
    status, out = run(repo.path)
    assert status == 0 and "rate_limiter (the server has no --rate-limit" in out
    assert "0 to 3 replicas, reserving 1 of 'GPU' and 2 of 'disk' each" in out
    assert "reserving 0.01 of 'GPU' each; with no GPU, 2 replicas, reserving nothing" in out
    assert "onnxruntime for version 3: 1 replica of 4 threads" in out and "it runs auto" in out
    assert "GPU" not in run("--force-cpu=true", repo.path / "auto")[1]


@pytest.mark.parametrize(
    ("config", "files", "says"),
    [
        ('backend: "dali"', {"1/model.dali": ""}, "config.pbtxt:1: Manta has no backend 'dali'"),
        ('backend: "onnxruntime"', {"1/net.onnx": ""}, "1/model.onnx does not exist"),
        ("", {"1/model.py": "\ndef ("}, "model.py:2: "),
        (io() + tensor("input", "X"), {"1/model.py": ""}, "listed twice"),
        ('input { name: "X" dims: 1 }', {"1/model.pt": ""}, "no data_type"),
        (
            io(),
            {"1/model.py": "", "serve.yaml": "autoscaling_config: {min_replicas: 2}"},
            "2 and 1",
        ),
        (io(), {}, "has no version"),
        (io(), {"v2/model.py": ""}, "a folder named 1, not v2/"),
        (
            io(),
            {"1/model.py": "class Model: pass"},
            "needs a class TritonPythonModel; it has Model",
        ),
        (None, {"1/model.onnx": LFS_POINTER}, "model.onnx is a Git LFS pointer"),
        (None, {"1/model.xml": "", "1/model.bin": LFS_POINTER}, "model.bin is a Git LFS pointer"),
        (None, {"config.toml": TOML.replace("double", "m"), "1/a.onnx": LFS_POINTER}, "Git LFS"),
        (
            io() + 'model_warmup { inputs { key: "X" value { input_data_file: "x" } } }',
            {"1/model.py": "from base import TritonPythonModel"},
            "warmup/x cannot be read",
        ),
    ],
)
def test_faults_of_a_folder(repo, run, config, files, says):
    folder = repo.add("m", config, files)
    for path in (folder, repo.path):
        status, out = run(path)
        assert status == 1 and says in out and "1 model, 1 error" in out


def test_ensembles_are_checked_as_far_as_their_steps_are_known(repo, run):
    repo.constant("known", 1)
    repo.add("completed_later", 'input { name: "X" }', {"1/model.onnx": ""})
    ensemble(repo, "unsure", io(), step("completed_later", "X", "Y"))
    assert run(repo.path)[0] == 0 and "steps are not checked" in run(repo.path)[1]
    ensemble(repo, "wrong", io("FP32"), step("known", "X", "Y"))
    ensemble(repo, "lacking", io(), step("nobody", "X", "Y"))
    status, out = run(repo.path)
    assert status == 1 and "as INT32" in out and "no such model" in out
    assert run(repo.path / "wrong", repo.path / "known")[0] == 1
    assert run(repo.path / "lacking", repo.path / "wrong/config.pbtxt")[0] == 0


def test_a_users_own_backend(repo, run, tmp_path):
    add_model(repo, "m", 3, "instance_group { kind: KIND_CPU count: 2 }")
    assert "set --backend-directory to a folder with scale/model.py" in run(repo.path)[1]
    status, out = run("--backend-directory", add_backend(tmp_path / "backends"), repo.path)
    assert status == 0 and "scale for version 1: 2 replicas" in out


def test_an_absent_backend_directory_is_a_warning(repo, run, tmp_path):
    repo.constant("m", 1)
    status, out = run("--backend-directory", tmp_path / "absent", repo.path)
    assert status == 0 and "absent is not a folder" in out and "1 warning" in out


@pytest.mark.parametrize("name", ["config.toml", "other.toml"])
def test_amds_model_by_its_folder_or_its_config(repo, run, name):
    folder = add_double(repo, {name: TOML, "pyproject.toml": "[project]"})
    for path in (folder, folder / name):
        status, out = run(path)
        assert status == 0 and out.startswith("double\n") and "1 model, 0 errors" in out
    assert "no config of AMD" in run(folder / "pyproject.toml")[1]


def test_the_ovms_flag_and_a_policy_that_selects_nothing(run, tmp_path):
    ovms = Ovms(tmp_path / "ovms")
    save_onnx(ovms.folder / "m/1/a.onnx")
    config = ovms.write(m={"model_version_policy": {"specific": {"versions": [2]}}})
    status, out = run("--ovms-config", config)
    assert status == 1 and f"{config}: model 'm': model_version_policy selects none" in out


def test_paths_that_are_nothing(run, tmp_path):
    status, out = run(tmp_path / "absent", tmp_path, "ftp://host/models")
    assert status == 1 and "does not exist" in out and "holds no model" in out and "3 errors" in out


@needs_configs
def test_public_configs_are_accepted_unless_their_backend_is_unknown(run):
    files = sorted((SHARED / "real-configs/parsed").iterdir())
    errors = re.findall("error: (.*)", run(*files)[1])
    unknown = [re.search(r"\.pbtxt:\d+: Manta has no backend '(\w+)'", line) for line in errors]
    assert all(found and found[1] not in BACKENDS for found in unknown), errors
    assert len(errors) < len(files) / 2


@needs_configs
def test_every_template_gets_an_error_with_its_line(run):
    for file in (SHARED / "real-configs/templates").iterdir():
        status, out = run(file)
        assert status == 1 and re.search(rf"error: {re.escape(str(file))}:\d+", out)


IMPORTS = """
import json, helper, lib.more, absent_one
from . import sibling
try:
    import optional
except ImportError:
    pass
class TritonPythonModel:
    def initialize(self, args):
        from absent_two.part import name
"""


@pytest.mark.parametrize(
    ("config", "files", "says"),
    [
        ("", {"requirements.txt": ""}, ["put `requirements: requirements.txt` in serve.yaml"]),
        ("", {"v2/model.py": ""}, ["v2 is not a version: name it by a number, such as 2"]),
        ("", {"1/serve.yaml": ""}, ["1/serve.yaml is not read"]),
        ("instance_group { kind: KIND_GPU }", {}, [] if own_gpu() else ["this machine has none"]),
        (
            "",
            {"1/model.py": IMPORTS, "1/helper.py": "", "lib/more.py": ""},
            ["model.py:2: it imports absent_one", "model.py:10: it imports absent_two"],
        ),
        ("", {"1/model.py": IMPORTS, "requirements.txt": "absent-one"} | NAMED, []),
    ],
)
def test_likely_mistakes_get_a_warning(repo, run, config, files, says):
    status, out = run(repo.constant("m", 1, config, files=files))
    assert status == 0 and out.count("warning: ") == len(says) and all(x in out for x in says)


@pytest.mark.slow
def test_with_load_each_model_is_loaded_and_asked(repo, run, tmp_path):
    repo.constant("good", 1, "version_policy { all {} }", versions=(1, 2))
    repo.each("calls", io(), "pb.InferenceRequest(model_name='good', inputs=r.inputs()).exec()")
    ensemble(repo, "pipeline", io(), step("good", "X", "Y"))
    habits.add_model(repo)
    pipelines.counter(repo)
    pipelines.total(repo)
    files = NAMED | wheel("fin", "1") | {"requirements.txt": "--no-index\n-f wheels\nfin"}
    repo.each("own", io(), "reply(Y=np.int32([__import__('fin').__version__]))", files=files)
    repo.each(
        "picky",
        io(),
        "pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.INVALID_ARG))",
    )
    repo.python("no_load", io(), "execute = None\ndef initialize(self, args): open('weights.bin')")
    repo.each("no_run", io(), "undefined")
    repo.each("crashes", io(), "os._exit(3)")
    repo.each("misnames", io(), "reply(y=get(r))")
    assert run(repo.path)[0] == 0
    status, out = run("--load", "--model-cache-directory", tmp_path, repo.path)
    reports = dict(re.findall(r"(?m)^(\w+)\n((?:  .*\n)+)", out))
    assert status == 1 and "4 errors, 2 warnings" in out, out
    assert reports["good"].count("answered with {'Y': [1]}") == 2
    for name in ("calls", "pipeline", "habits", "count", "total", "own"):
        assert "ran: version 1 loaded" in reports[name], out
    assert "warning: version 1 loaded, but" in reports["picky"]
    assert "weights.bin" in reports["no_load"] and "NameError" in reports["no_run"]
    assert "status 3" in reports["crashes"] and "the output 'y'" in reports["misnames"]
