import pytest

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository import scan as scanning
from serve_app.repository.support import ignored_settings
from tests.support.repository import SHARED, Repository, io, tensor

CODE = {"1/model.py": ""}
PLAN, SHAPE = 'platform: "tensorrt_plan" ', "is_shape_tensor: true"


def scan(settings):
    return {id.name: found for id, found in scanning.scan(settings).items()}


def read(repo, config, files=CODE, **settings):
    repo.add("m", config, files)
    return scan(Settings(model_repository=repo.path, **settings))["m"]


@pytest.mark.parametrize(
    ("config", "file", "backend", "platform"),
    [
        (None, "model.onnx", "onnxruntime", "onnxruntime_onnx"),
        ("", "model.py", "python", ""),
        ("", "model.pt", "pytorch", "pytorch_libtorch"),
        ("", "model.pt2", "pytorch", "torch_aoti"),
        ('backend: "pytorch"', "model.pt2", "pytorch", "torch_aoti"),
        ('backend: "pytorch" default_model_filename: "a.pt2"', "a.pt2", "pytorch", "torch_aoti"),
        (None, "model.savedmodel/saved_model.pb", "tensorflow", "tensorflow_savedmodel"),
        ('backend: "tensorflow"', "model.graphdef", "tensorflow", "tensorflow_graphdef"),
        (None, "model.plan", "tensorrt", "tensorrt_plan"),
        ('platform: "onnxruntime_onnx"', "model.py", "onnxruntime", "onnxruntime_onnx"),
        (
            'backend: "pytorch" default_model_filename: "a.pt"',
            "a.pt",
            "pytorch",
            "pytorch_libtorch",
        ),
    ],
)
def test_the_backend_is_completed(repo, config, file, backend, platform):
    got = read(repo, config, {f"1/{file}": ""}).config
    assert (got.name, got.backend, got.platform) == ("m", backend, platform)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [1, 2, 10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [1, 7] } }", [1]),
    ],
)
def test_version_policy(repo, policy, versions):
    files = {f"{folder}/model.py": "" for folder in ("1", "2", "10", "011", "notes")}
    source = read(repo, policy, files)
    assert source.versions == versions
    assert any("011" in warning for warning in source.warnings)


@pytest.mark.parametrize(
    ("config", "line", "says"),
    [
        ("\nmax_batch_size: ${size}", 2, "parse integer"),
        ("\n\nmax_batchsize: 1", 3, "max_batchsize"),
        ('# name\nname: "other"', 2, "differs from the folder's"),
        ("\nmax_batch_size: -1", 2, "negative"),
        ('\nbackend: "dali"', 2, "no backend 'dali'"),
        (PLAN + "instance_group {\nkind: KIND_CPU }", 2, "only on a GPU"),
        (PLAN + 'instance_group {\nprofile: "fast" }', 2, "not a number"),
        ('instance_group {\nprofile: "0" }', 2, "only TensorRT"),
        (PLAN + "max_batch_size: 2" + tensor("input", "Z", more=SHAPE), 1, "max_batch_size 0"),
        (tensor("input", "Z", more=SHAPE), 1, "only TensorRT"),
        ('\nplatform: "caffe"', 2, "'caffe' is unknown"),
        ('backend: "pytorch"\nplatform: "onnxruntime_onnx"', 2, "does not go with"),
        ("instance_group {\nkind: KIND_CPU\ngpus: 0 }", 3, "cannot list gpus"),
        ("\nversion_policy { specific { versions: 5 } }", 2, "selects none"),
        ('\nmodel_repository_agents { agents { name: "x" } }', 2, "model_repository_agents"),
        (io() + tensor("output", "Z", dims=[0]), 3, "output 'Z' has dims [0]"),
        (io() + tensor("input", "Z", dims=[]), 3, "no dims"),
        ('\ninput { name: "Z" dims: 1 }', 2, "no data_type"),
        (tensor("input", "X") * 2, 1, "twice"),
        (tensor("input", "Z", dims=[4], more="reshape { shape: 3 }"), 1, "cannot be reshaped"),
        (tensor("input", "Z", dims=[-1, 2], more="reshape { shape: [2, -1] }"), 1, "reshaped"),
        (tensor("input", "Z", more="reshape {}"), 1, "empty reshape"),
        (tensor("input", "Z", more="format: FORMAT_NCHW"), 1, "three dims"),
        (tensor("output", "Z", more='\nlabel_filename: "absent"'), 2, "No such file"),
        ("max_batch_size: 2 dynamic_batching {\npreferred_batch_size: 3 }", 2, "within 1 to"),
        ("\ndynamic_batching { priority_levels: 2 }", 2, "default_priority_level 0"),
        (
            "dynamic_batching { priority_levels: 2 default_priority_level: 1\n"
            "preserve_ordering: true }",
            2,
            "cannot go with",
        ),
    ],
)
def test_an_error_names_file_line_and_cause(repo, config, line, says):
    error = read(repo, config, disable_auto_complete_config=True)
    assert isinstance(error, LoadError)
    assert f"m/config.pbtxt:{line}:" in str(error) and says in str(error)


@pytest.mark.parametrize(
    ("config", "files", "settings", "says"),
    [
        ("", {"model.py": ""}, {}, "no version"),
        (None, {"1/weights.bin": ""}, {}, "backend cannot be told"),
        (None, {"1/w.bin": "", "config.pbtxt.txt": ""}, {}, "config.pbtxt.txt is not read"),
        (None, CODE, {"disable_auto_complete_config": True}, "config.pbtxt is missing"),
        ("name: 'm'".encode("utf-16"), CODE, {}, "not UTF-8"),
        ("", CODE | {"serve.yaml": "num_replica: 2"}, {}, "did you mean 'num_replicas'"),
        ("", CODE | {"serve.yaml": "num_replicas: 2\nnum_replicas: 3"}, {}, "serve.yaml:2"),
        ("", CODE | {"serve.yaml": "a:\n\tb: 1"}, {}, "serve.yaml:2"),
        ("", CODE | {"serve.yaml": "ray_actor_options: {num_gpus: 1.5}"}, {}, "num_gpus"),
        ("", CODE | {"serve.yaml": "- 1"}, {}, "serve.yaml"),
    ],
)
def test_other_faults(repo, config, files, settings, says):
    error = read(repo, config, files, **settings)
    assert isinstance(error, LoadError) and says in str(error)


def test_files_as_windows_saves_them(repo):
    config = (
        tensor("output", "Y", dims=[2], more='label_filename: "labels.txt"') + "max_batch_size: 2"
    )
    files = {
        "labels.txt": "\ufeffcafé \r\nthé\r\n\r\n",
        "serve.yaml": "\ufeff# two\r\nnum_replicas: 2\r\nray_actor_options:\r\n  # num_cpus: 1\r\n",
    }
    saved = b"\xef\xbb\xbf# caf\xe9\r\n\r\n" + config.replace("\n", "\r\n").encode()
    source = read(repo, saved, CODE | files)
    assert (source.config.max_batch_size, source.options.num_replicas) == (2, 2)
    assert (source.labels, source.warnings) == ({"Y": ["café", "thé"]}, [])


@pytest.mark.parametrize(
    ("config", "files", "says"),
    [
        ("response_cache { enable: true }", {}, "response_cache (the server has no --cache"),
        ("optimization { cuda { graphs: true } }", {}, "optimization.cuda"),
        ("instance_group { rate_limiter { priority: 1 } }", {}, "instance_group.rate_limiter"),
        ('backend: "onnxruntime" parameters { key: "typo" value {} }', {}, "parameters['typo']"),
        ("", {"serve.yml": ""}, "serve.yml is not read"),
        (None, {"Config.pbtxt": ""}, "Config.pbtxt is not read"),
        (tensor("output", "Y", more='label_filename: "l"'), {"l": "# title\na"}, "has 2 lines"),
    ],
)
def test_what_has_no_effect_is_named(repo, config, files, says):
    (warning,) = read(repo, config, CODE | files).warnings
    assert says in warning


@pytest.mark.parametrize(
    ("backend", "idle"),
    [
        ("onnxruntime", ["auto_mixed_precision", "gpu_io"]),
        ("tensorflow", ["cuda", "gpu_io", "tensorrt"]),
        ("pytorch", ["auto_mixed_precision", "cuda", "gpu_io", "tensorrt"]),
    ],
)
def test_accelerators_without_a_counterpart_are_named(repo, backend, idle):
    names = ("tensorrt", "cuda", "gpu_io", "auto_mixed_precision")
    given = "".join(f'gpu_execution_accelerator {{ name: "{name}" }}' for name in names)
    config = f'backend: "{backend}" optimization {{ execution_accelerators {{ {given} }} }}'
    assert [warning.split("'")[1] for warning in read(repo, config).warnings] == idle


def test_settings_that_have_no_effect_are_named(repo):
    given = ["onnxruntime,default-max-batch-size=8", "python,shm-default-byte-size=1", "x=1"]
    settings = Settings(model_repository=repo.path, backend_config=given, repository_poll_secs=1)
    poll, shm, x = ignored_settings(settings)
    assert "poll" in poll and "python,shm-default-byte-size" in shm and "'x'" in x


def test_serve_yaml_is_laid_over_the_defaults(repo):
    defaults = {"num_replicas": 3, "ray_actor_options": {"num_cpus": 1, "num_gpus": 0.5}}
    files = CODE | {"serve.yaml": "ray_actor_options: {num_gpus: 1}"}
    options = read(repo, "", files, model_defaults=defaults).options
    actor = options.ray_actor_options
    assert (options.num_replicas, actor.num_cpus, actor.num_gpus) == (3, 1, 1)


def test_several_repositories(repo, tmp_path):
    other = Repository(tmp_path / "other")
    for where, name in ((repo, "a"), (repo, "twice"), (other, "twice"), (other, ".git")):
        where.add(name, "", CODE)
    roots = [repo.path, other.path, repo.path]
    found = scan(Settings(model_repository=roots))
    assert list(found) == ["a", "twice"] and str(other.path) in str(found["twice"])
    found = scan(Settings(model_repository=roots, model_control_mode="explicit", load_model=["b"]))
    assert list(found) == ["b"] and "no repository" in str(found["b"])


def test_a_model_is_not_a_repository(repo):
    with pytest.raises(LoadError, match="is one model"):
        scan(Settings(model_repository=repo.add("m", "", CODE)))


@pytest.mark.skipif(not SHARED.exists(), reason="the collection of public configs is absent")
def test_public_configs_load_or_get_an_error_with_the_files_name(repo):
    for file in (SHARED / "real-configs").glob("*/*.pbtxt"):
        repo.add(f"{file.parent.name}-{file.stem}", file.read_bytes(), CODE)
    found = scan(Settings(model_repository=repo.path))
    assert len(found) > 100
    for name, outcome in found.items():
        if name.startswith("templates") or isinstance(outcome, LoadError):
            assert f"{name}/config.pbtxt:" in str(outcome)
