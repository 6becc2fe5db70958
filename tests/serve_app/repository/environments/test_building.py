import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.environments import installing
from serve_app.repository.environments.building import provide
from serve_app.repository.environments.pip_output import cause_in
from serve_app.repository.environments.spec import SITE_PACKAGES
from serve_app.repository.source import read_model
from serve_app.storage.folder import LocalFolder
from tests.support.environments import NAMED, env_path, installed, packed, wheel
from tests.support.repository import io


@pytest.fixture
def build(repo, tmp_path):
    def build(files, config=""):
        folder = repo.add("m", config, {"1/model.py": ""} | files)
        recipe = read_model(LocalFolder(str(folder)), Settings(model_repository="x")).environment
        home = tmp_path / "cache" / "environments" / recipe.name
        provide(recipe, home, lambda: folder, "yaml")
        return home

    return build


def version_in(home, module="fin"):
    command = [sys.executable, "-c", f"import {module} as m; print(m.__version__, end='')"]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(home)}, text=True)


def test_only_what_the_server_lacks_is_installed_even_if_it_has_no_pip(build, monkeypatch):
    monkeypatch.setattr(installing, "PathFinder", SimpleNamespace(find_spec=lambda name: None))
    files = wheel("fin", "1", needs=["numpy"])
    home = build(NAMED | files | {"requirements.txt": f"--no-index\n{next(iter(files))}"})
    assert version_in(home) == "1"
    assert not list((home / "prefix" / SITE_PACKAGES).glob("numpy*"))


def test_a_dependency_on_another_ray_is_named(build):
    files = wheel("fin", "1", needs=["ray==1"]) | wheel("ray", "1")
    with pytest.raises(LoadError, match=r"fin 1 depends on ray==1; the server .* needs ray"):
        build(NAMED | files | {"requirements.txt": "--no-index\n-f wheels\nfin"})


def test_an_archive_is_unpacked_once(build):
    home = build({"env.tar.gz": packed(installed("fin", "1"), links={"bin/x": "/x"})}, env_path())
    (home / "mark").touch()
    assert build({}, env_path()) == home
    assert (home / "mark").exists()
    assert version_in(home) == "1"
    assert not (home / "prefix/bin/x").is_symlink()


@pytest.mark.parametrize(("place", "is_used_where_it_lies"), [("env", False), ("../.env", True)])
def test_a_folder_comes_behind_the_standard_library(build, place, is_used_where_it_lies):
    files = installed("fin", "1", code="import json") | {"json.py": "1/0"}
    files = {f"{place}/{SITE_PACKAGES}/{path}": text for path, text in files.items()}
    home = build(files, env_path(f"$$TRITON_MODEL_DIRECTORY/{place}"))
    assert version_in(home) == "1"
    assert (home / "prefix").is_symlink() == is_used_where_it_lies


def test_an_environment_that_nobody_uses_goes_when_it_is_superseded(build):
    held = build({"env.tar.gz": packed(installed("fin", "1"))}, env_path())
    unused = held.with_name(held.name.partition("-")[0] + "-0")
    unused.mkdir()
    assert version_in(build({"env.tar.gz": packed(installed("fin", "2"))}, env_path())) == "2"
    assert (held.exists(), unused.exists()) == (True, False)


@pytest.mark.parametrize(
    ("archive", "says"),
    [
        (packed({"a.py": ""}, "lib/python3.8/site-packages"), "it has Python 3.8"),
        (packed({"a.py": ""}, "other"), "not an environment"),
        (b"text", "cannot be unpacked"),
        (packed(installed("fin", "1"))[:-60], "cannot be unpacked"),
        (packed({"escaped": ""}, "../.."), "outside the destination"),
        (packed({}, links={f"{SITE_PACKAGES}/a": "../../../../a"}), "outside the destination"),
        (packed(installed("protobuf", "3.20.3")), "protobuf 3.20.3, but Manta needs"),
        (packed(installed("ray", "2.9.0")), "ray 2.9.0, but the running Ray"),
        (packed(installed("pydantic_core", "1")), "but the server's pydantic needs"),
        (packed(installed("PyYAML", "7", code="1/0", module="yaml")), r"\(in yaml\): ZeroDiv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_cannot_work_points_to_requirements(build, tmp_path, archive, says):
    with pytest.raises(LoadError, match=rf"{says}.*requirements\.txt"):
        build({"env.tar.gz": archive}, env_path())
    assert [path.suffix for path in (tmp_path / "cache/environments").iterdir()] == [".lock"]


def test_a_shared_process_refuses_the_model(repo, serve):
    repo.each("m", io() + env_path(), files={"env.tar.gz": packed(installed("fin", "1"))})
    with pytest.raises(LoadError, match="a process of its own"):
        serve()


def test_pips_cause_is_short_and_holds_no_credentials():
    output = """
        Looking in indexes: https://me:secret@x.test/simple
        WARNING: Retrying (Retry(total=0)) after connection broken by 'E('<a at 0x1>: refused')': /s
        ERROR: HTTP error 403 while getting https://se@cret@x.test/a.whl?sig=secret
    """
    assert cause_in(output) == (
        "HTTP error 403 while getting https://****@x.test/a.whl?****; "
        "an index could not be reached: E('refused')"
    )


def test_finding_pip_leaves_setuptools_importable():
    code = f"import {installing.__name__} as module; module._pip(); import setuptools"
    subprocess.run([sys.executable, "-c", code], check=True)
