"""Backends that users write in Python."""

import sys

import numpy as np
import pytest

from serve_app import Server
from serve_app.config.settings import Settings
from serve_app.repository.checking import check
from tests.support.environments import packed
from tests.support.own_backends import SCALE, add_backend, add_model, saying
from tests.support.repository import io

X = {"X": np.int32([2])}


@pytest.fixture
def backends(tmp_path):
    return add_backend(tmp_path / "backends")


def checked(path, backends=None):
    ((_, outcome),) = check([str(path)], Settings(model_repository=".", backend_directory=backends))
    return outcome


@pytest.mark.parametrize("runtime", ["", 'runtime: "model.py"'])
def test_models_share_a_backend_that_completes_their_configs(repo, serve, backends, runtime):
    add_model(repo, "triple", 3, runtime)
    assert checked(repo.path, backends).warnings == []
    add_model(repo, "tenfold", 10, runtime)
    client = serve(backend_directory=backends)
    assert [client.infer(name, X)["Y"].item() for name in ("triple", "tenfold")] == [6, 20]
    config = client.call("/v2/models/triple/config")[1]
    assert (config["backend"], config["runtime"]) == ("scale", "model.py")
    assert not list(backends.rglob("__pycache__"))


def test_in_process_the_backend_keeps_its_own_modules(repo, backends):
    add_model(repo, "m", 3, files={"1/scaling.py": "raise ImportError"})
    with Server(repo.path, backend_directory=backends, force_cpu=True) as server:
        assert server.infer("m", X)["Y"].tolist() == [6]
    assert "scaling" not in sys.modules


def test_the_version_comes_first_and_the_backend_directory_last(repo, serve, backends):
    files = {"1/model.py": saying(11), "2/model.py": "class Net: ...", "3/factor": "7"}
    add_model(repo, "m", 1, io() + "version_policy { all {} }", files | {"2/factor": "5"})

    def answers():
        client = serve(backend_directory=backends)
        body = {"inputs": [{"name": "X", "datatype": "INT32", "shape": [1], "data": [2]}]}
        replies = (client.call(f"/v2/models/m/versions/{v}/infer", body)[1] for v in (1, 2, 3))
        return [reply["outputs"][0]["data"][0] for reply in replies]

    assert answers() == [11, 10, 14]
    assert "pbtxt:1: version 2 has no model.py" in str(checked(repo.path))
    repo.add("m", None, {"model.py": saying(12)})
    assert answers() == [11, 12, 12]
    assert checked(repo.path).warnings == []


def test_runtime_puts_a_script_in_place_of_a_built_in_backend(repo, serve, backends):
    config = 'backend: "pytorch" runtime: "model.py"' + io()
    folder = repo.add("m", config, {"1/model.pt": "", "1/factor": "4"})
    (warning,) = checked(folder, backends).warnings
    assert "runtime (--backend-directory has no pytorch/model.py) has no effect" in warning
    (backends / "scale").rename(backends / "pytorch")
    assert serve(backend_directory=backends).infer("m", X)["Y"].tolist() == [8]
    for other in ("", 'runtime: "libtriton_pytorch.so"'):
        source = checked(repo.add("m", 'backend: "pytorch"' + io() + other), backends)
        assert source.custom_backend is None and len(source.warnings) == bool(other)


@pytest.mark.parametrize("name", ["..", ".", "../outside", "scale/../../outside", "{outside}"])
def test_a_name_cannot_leave_the_directory(repo, backends, tmp_path, name):
    (tmp_path / "outside").mkdir()
    for folder in (tmp_path, backends, tmp_path / "outside"):
        (folder / "model.py").write_text(SCALE)
    repo.add("m", f'backend: "{name.format(outside=tmp_path / "outside")}"', {"1/factor": ""})
    assert "must be a name, and not a path" in str(checked(repo.path, backends))


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ('backend: "other"', "backends/other/model.py does not exist"),
        (f'backend: "{"x" * 300}"', "Manta has no backend"),
        ('backend: "scale"\nruntime: "../model.py"', "pbtxt:2: Manta has no backend 'scale', and"),
    ],
    ids=["absent", "long", "runtime"],
)
def test_a_backend_that_cannot_be_found(repo, backends, config, says):
    folder = repo.add("m", config, {"1/factor": ""})
    for path in (folder, folder / "config.pbtxt"):
        assert says in str(checked(path, backends))


def test_a_fault_names_its_line_but_not_the_servers_folder(repo, serve, backends):
    add_model(repo, "m", 3)
    (backends / "scale/model.py").write_text("\ndef (")
    assert f"{backends}/scale/model.py:2: " in str(checked(repo.path, backends))
    (backends / "scale/model.py").write_text("\n\n1 / 0")
    client = serve(backend_directory=backends, exit_on_error=False)
    (row,) = client.call("/v2/repository/index", {})[1]
    assert row["reason"].startswith("<backend directory>/scale/model.py:3: ZeroDivision")


def test_a_load_notices_that_the_backend_has_changed(repo, serve, backends):
    add_model(repo, "m", 3, io())
    client = serve(backend_directory=backends, model_control_mode="explicit", load_model="m")
    (backends / "scale/model.py").write_text(saying(9))
    client.load("m")
    assert client.infer("m", X)["Y"].tolist() == [9]


def test_a_backend_can_stream_and_bring_an_environment(repo, backends):
    add_model(repo, "m", 3, io() + "model_transaction_policy { decoupled: true }")
    assert checked(repo.path, backends).environment is None
    archive = backends / "scale/pb_exec_env_model.py.tar.gz"
    archive.write_bytes(packed({}))
    assert checked(repo.path, backends).environment.path == str(archive)
