"""Which models join a pool, and what the user is told of those that do not."""

import pytest
import yaml

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId
from serve_app.repository.pool_advice import pool_advice
from serve_app.repository.scan import scan
from serve_app.repository.support import ignored_settings
from tests.support.pools import adder
from tests.support.repository import io

MAIN = "{model_defaults: {pool: main}}"
WITH_PYTHON = "{model_defaults: {pool: main, pool_python: true}}"
WITH_GPU = "{model_defaults: {pool: main}, pools: {main: {ray_actor_options: {num_gpus: 1}}}}"
SCALING = "{model_defaults: {pool: main}, pools: {main: {num_replicas: auto}}}"
IN_INGRESS = "{model_defaults: {pool: ingress}}"
INGRESS_WITH_GPU = "{ingress_options: {ray_actor_options: {num_gpus: 1}}}"
ON_GPU = "instance_group { kind: KIND_GPU }"
ENV = "ray_actor_options: {runtime_env: {env_vars: {A: b}}}"


def settings_of(repo, text):
    return Settings(model_repository=repo.path, **yaml.safe_load(text))


def read(repo, backend, own, settings, config=""):
    if backend == "python":
        repo.each("m", io() + config)
    else:
        adder(repo, "m", 1, io() + config)
    repo.add("m", None, {"serve.yaml": own, "requirements.txt": "six"})
    return scan(settings_of(repo, settings))[ModelId("m")]


@pytest.mark.parametrize(
    ("backend", "own", "settings", "config", "pool", "warning"),
    [
        ("onnx", "", "{}", "", "", ""),
        ("onnx", "pool: a", "{}", "", "a", ""),
        ("onnx", "", MAIN, "", "main", ""),
        ("onnx", "pool: a\r\n", MAIN, "", "a", ""),
        ("onnx", "pool: None", MAIN, "", "", ""),
        ("onnx", "pool: false", MAIN, "", "", ""),
        ("onnx", "load: On-Demand", "{}", "", "default", ""),
        ("onnx", "{pool: none, load: on_demand}", MAIN, "", "", "load has no effect"),
        ("onnx", "num_replicas: 2", MAIN, "", "", ""),
        ("onnx", "{pool: a, num_replicas: 2}", "{}", "", "a", "num_replicas has no effect"),
        ("onnx", "pool: Main", "{pools: {main: }}", "", "Main", "did you mean 'main'"),
        ("onnx", "", MAIN, ON_GPU, "", ""),
        ("onnx", "pool: main", "{}", ON_GPU, "", "it needs a GPU"),
        ("onnx", "pool: main", "{force_cpu: true}", ON_GPU, "main", ""),
        ("onnx", "", WITH_GPU, ON_GPU, "main", ""),
        ("onnx", "ray_actor_options: {num_gpus: 2}", WITH_GPU, "", "", ""),
        ("onnx", f"{{pool: a, {ENV}}}", "{}", "", "", "its runtime_env differs"),
        ("onnx", f"{{pool: a, {ENV}}}", f"{{pools: {{a: {{{ENV}}}}}}}", "", "a", ""),
        ("onnx", "pool: main", SCALING, "sequence_batching {}", "", "sequences need fixed"),
        ("onnx", "", IN_INGRESS, "", "ingress", ""),
        ("onnx", "pool: Ingress", "{}", "", "Ingress", "did you mean 'ingress'"),
        ("onnx", "pool: ingress", "{}", "sequence_batching {}", "", "its sequences would end"),
        ("onnx", "pool: ingress", "{}", ON_GPU, "", "it needs a GPU"),
        ("onnx", "pool: ingress", INGRESS_WITH_GPU, ON_GPU, "ingress", ""),
        ("onnx", "{pool: ingress, num_replicas: 2}", "{}", "", "ingress", "in ingress_replicas"),
        ("python", "", IN_INGRESS, "", "", ""),
        ("python", "pool: ingress", "{}", "", "ingress", ""),
        ("python", "", MAIN, "", "", ""),
        ("python", "", WITH_PYTHON, "", "main", ""),
        ("python", "pool: main", "{}", "", "main", ""),
        ("python", "load: on_demand", MAIN, "", "", "only if its serve.yaml names the pool"),
        ("python", "requirements: requirements.txt", WITH_PYTHON, "", "", ""),
        ("python", "{pool: a, requirements: requirements.txt}", "{}", "", "", "environment"),
        ("python", "pool: a", "{}", "instance_group { count: 2 }", "a", "instance_group is cut"),
    ],
)
def test_where_a_model_runs(repo, backend, own, settings, config, pool, warning):
    source = read(repo, backend, own, settings, config)
    assert source.pool == pool
    assert [warning in each for each in source.warnings] == [True] * bool(warning)


@pytest.mark.parametrize("own", ["pool: a/b", "pool: ''", "pool: [a]", "load: lazy"])
def test_a_bad_value_is_an_error_that_names_its_key(repo, own):
    error = read(repo, "onnx", own, "{}")
    assert isinstance(error, LoadError) and f"serve.yaml: {own[:4]}" in str(error)


def test_a_pool_takes_what_it_does_not_give_from_the_defaults(repo):
    text = "{model_defaults: {num_replicas: 3, idempotent: true, ray_actor_options: {num_cpus: 1}},"
    text += " pools: {a: {num_replicas: 2, max_resident_bytes: 2 GiB}}}"
    given, named = map(settings_of(repo, text).for_pool, ("a", "other"))
    assert (given.num_replicas, given.max_resident_bytes) == (2, 2**31)
    assert (named.num_replicas, named.max_resident_bytes) == (3, None)
    assert given.ray_actor_options.num_cpus == named.ray_actor_options.num_cpus == 1


def test_the_options_of_a_users_own_pool_named_ingress_are_each_warned_of(repo):
    text = "{ingress_replicas: 2, pools: {ingress: {num_replicas: 5, max_resident_bytes: 1 GiB}}}"
    settings = settings_of(repo, text)
    pool, (warning,) = settings.for_pool("ingress"), ignored_settings(settings)
    assert (pool.num_replicas, pool.max_resident_bytes) == (2, 2**30)
    assert "pools.ingress.num_replicas has no effect" in warning and "another name" in warning


@pytest.mark.parametrize(
    ("onnx", "python", "settings", "advice"),
    [
        (9, 0, "{}", ""),
        (10, 3, "{}", "add --model-defaults '{pool: main}'"),
        (4, 6, "{}", "add --model-defaults '{pool: main, pool_python: true}'"),
        (10, 3, MAIN, ""),
        (0, 10, MAIN, "add 'pool: main, pool_python: true' to --model-defaults"),
    ],
)
def test_the_flag_is_suggested_when_it_would_save_many_processes(
    repo, onnx, python, settings, advice
):
    for number in range(onnx):
        adder(repo, f"o{number}", 1)
    for number in range(python):
        repo.constant(f"p{number}", 1)
    settings = settings_of(repo, settings)
    assert pool_advice(scan(settings).values(), settings).rpartition("pool, ")[2] == advice
