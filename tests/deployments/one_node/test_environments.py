from pathlib import Path

import click
import numpy as np

from tests.support.cluster import Deployed
from tests.support.environments import NAMED, env_path, installed, packed, wheel
from tests.support.own_backends import add_backend, add_model
from tests.support.repository import io


def test_each_model_gets_its_own_packages(repo, tmp_path):
    def add(name, files, answer="__import__('fin').__version__", config=""):
        config += io(out="BYTES") + "instance_group { kind: KIND_CPU }"
        repo.each(name, config, f"reply(Y=text({answer}))", files=files)

    def wanting(line):
        return {"requirements.txt": f"--no-index\n--find-links wheels\n{line}\n"}

    as_in_serve = {"serve.yaml": "ray_actor_options: {runtime_env: {pip: requirements.txt}}"}
    add("old", NAMED | wanting("fin==1") | wheel("fin", "1"))
    add("new", as_in_serve | wanting("fin==2") | wheel("fin", "2"))
    add("plain", wanting("fin==1"), "__import__('importlib').util.find_spec('fin')")
    add("broken", NAMED | wanting("fin==3") | wheel("fin", "1"))
    # A replica imports click before its model, and Ray has a copy of colorama of its own.
    files = {f"click/{x.name}": x.read_text("ascii", "ignore") for x in _sources(click)}
    files["click/__init__.py"] += "\nMARK = 'packed'"
    files |= installed("fin", "4") | installed("colorama", "9")
    answer = "[__import__('click').MARK, *(__import__(x).__version__ for x in ('fin', 'colorama'))]"
    add("conda", {"env.tar.gz": packed(files)}, answer, env_path())
    # A user's own backend brings the packages of its models.
    backends = add_backend(tmp_path / "backends")
    code = "import fin\ndef times(x, factor): return x * factor * int(fin.__version__)"
    (backends / "scale/scaling.py").write_text(code)
    (backends / "scale/pb_exec_env_model.py.tar.gz").write_bytes(packed(installed("fin", "5")))
    add_model(repo, "own", 3, "instance_group { kind: KIND_CPU }")

    flags = ["--model-cache-directory", tmp_path, "--backend-directory", backends]
    before = set(repo.path.rglob("*"))
    with Deployed(repo, "--exit-on-error=false", *flags) as server:
        told = [server.client.told(name) for name in ("old", "new", "plain", "conda")]
        assert told == ["1", "2", None, ["packed", "4", "9"]]
        assert server.client.infer("own", {"X": np.int32([2])})["Y"].tolist() == [30]
        _, index = server.client.call("/v2/repository/index", {})
        (reason,) = (row["reason"] for row in index if row["name"] == "broken")
        assert "No matching distribution found for fin==3" in reason
        assert len(reason) < 500
    assert set(repo.path.rglob("*")) == before


def _sources(package):
    return Path(package.__file__).parent.glob("*.py")
