from importlib.metadata import version

import pytest
from pydantic import ValidationError

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.environments.installing import MODEL_URL
from serve_app.repository.source import read_model
from serve_app.storage.folder import LocalFolder
from serve_app.storage.upload import Upload
from tests.support.environments import NAMED, env_path, wheel

WHEEL = "wheels/fin-1-py3-none-any.whl"


def read(repo, files, config=""):
    folder = repo.add("m", config, {"1/model.py": ""} | files)
    return read_model(LocalFolder(str(folder)), Settings(model_repository=repo.path))


def requirements(repo, text, files=()):
    return read(repo, NAMED | {"requirements.txt": text} | dict(files)).environment


def test_a_file_that_is_not_named_is_ignored(repo):
    source = read(repo, {"requirements.txt": "ray==1"})
    assert (source.environment, source.warnings) == (None, [])


def test_serves_spelling_means_the_same(repo):
    yaml = "ray_actor_options: {num_cpus: 1, runtime_env: {pip: r.txt, env_vars: {A: b}}}"
    source = read(repo, {"serve.yaml": yaml, "r.txt": "fin"})
    assert source.environment.wanted == ["fin"]
    assert source.options.ray_actor_options.runtime_env == {"env_vars": {"A": "b"}}
    assert source.options.ray_actor_options.num_cpus == 1


@pytest.mark.parametrize(
    "defaults", [{"requirements": "r.txt"}, {"ray_actor_options": {"runtime_env": {"pip": "r"}}}]
)
def test_the_defaults_name_no_file(defaults):
    with pytest.raises(ValidationError, match="only a model's own"):
        Settings(model_repository="x", model_defaults=defaults)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_they_are_saved(repo, encoding):
    text = (
        "# café\r\n\r\n--no-index -f wheels\r\n--extra-index-url=https://x.test/s\r\n"
        "a==1 \\\r\n  --hash=sha256:00  # why\r\nray==1; python_version < '3'\r\n-r more/r.txt"
    )
    more = {"more/r.txt": f"../{WHEEL}[x]\nfin @ file:../{WHEEL}\n-cc.txt", "more/c.txt": "b<2"}
    found = requirements(repo, text.encode(encoding), more | wheel("fin", "1"))
    assert found.constraints == ["b<2"]
    assert found.wanted == [
        "--no-index",
        f"--find-links '{MODEL_URL}/wheels'",
        "--extra-index-url https://x.test/s",
        "a==1 --hash=sha256:00",
        "ray==1 ; python_version < '3'",
        f"fin[x] @ {MODEL_URL}/{WHEEL}",
        f"fin @ {MODEL_URL}/{WHEEL}",
    ]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("Ray[serve]==2.9.0", f"the running Ray needs ray=={version('ray')}"),
        ("ray<2.10", "the running Ray"),
        ("numpy==1.25.*", "needs numpy>="),
        ("pydantic~=1.10", "needs pydantic"),
        ("wheels/ray-1-py3-none-any.whl", "the running Ray"),
        ("fin=1", "Expected"),
        ("-r requirements.txt", "includes itself"),
        ("-r absent.txt", "cannot be read"),
        ("-r ../other/r.txt", "inside the model's folder"),
        (WHEEL, "does not exist"),
        ("-e .", "build a wheel"),
        ("./source", "build a wheel"),
        ("--index-url", "needs a value"),
        ("--idnex-url https://me:secret@x.test/?token=secret", "not an option"),
    ],
)
def test_a_fault_is_named_with_its_line(repo, line, says):
    with pytest.raises(LoadError, match=r"requirements\.txt:3: ") as caught:
        requirements(repo, f"a\\\n==1\n{line}", wheel("ray", "1"))
    assert says in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("line", [f"ray=={version('ray')}", "ray>=2", "numpy>2.0,<2.0.1", "numpy"])
def test_a_pin_that_fits_is_taken(repo, line):
    assert requirements(repo, line).wanted == [line]


@pytest.mark.parametrize(
    ("files", "config", "says"),
    [
        (NAMED, "", "requirements.txt cannot be read"),
        ({"serve.yaml": "requirements: /r.txt"}, "", "inside the model's folder"),
        ({}, env_path(), r"config.pbtxt:1: .* does not exist; .*requirements.txt"),
        ({}, env_path("s3://bucket/env.tar.gz"), "must be a local path"),
        (
            {"serve.yaml": "ray_actor_options: {runtime_env: {conda: x}}", "env.tar.gz": "x"},
            env_path(),
            "cannot be combined with runtime_env.conda",
        ),
    ],
)
def test_other_faults(repo, files, config, says):
    with pytest.raises(LoadError, match=says):
        read(repo, files, config)


def test_requirements_stand_in_for_a_packed_environment(repo):
    source = read(repo, NAMED | {"requirements.txt": "fin"}, env_path("/absent"))
    assert source.environment.wanted == ["fin"]
    assert "in place of EXECUTION_ENV_PATH" in source.warnings[0]


def test_only_a_change_to_what_is_installed_gives_a_new_environment():
    def name(**changes):
        files = {"serve.yaml": b"requirements: r", "r": b"-f w\nfin", "w/a.whl": b"1"}
        files |= {"1/model.py": b""} | changes
        return read_model(Upload.of("m", files), Settings(model_repository="x")).environment.name

    assert name() == name(**{"1/model.py": b"#"})
    assert len({name(), name(r=b"-f w\nfin==1"), name(**{"w/a.whl": b"2"})}) == 3
