"""The readers of what operators write. A path or a URL in an input is never followed."""

import functools
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from serve_app.config.serve_options import ServeOptions
from serve_app.config.settings import Settings
from serve_app.config.strict import parse_yaml
from serve_app.core.errors import LoadError
from serve_app.repository import source
from serve_app.repository.environments import requirements_file
from serve_app.repository.formats.ovms.entry import Entry, convert
from serve_app.repository.formats.ovms.root import OvmsRoot
from serve_app.storage.folder import LocalFolder
from tests.fuzz.target import Target
from tests.support.amd import TOML
from tests.support.repository import io

_SETTINGS = Settings(model_repository=["models"])
_NO_FILES = SimpleNamespace(
    path=SimpleNamespace(isabs=os.path.isabs, isdir=lambda _: False, exists=lambda _: False)
)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def _folder(file, data):
    """Of a model that has this file, and an empty one for its weights."""
    path = Path(_scratch().name, file, "double")
    if not path.exists():
        (path / "1").mkdir(parents=True)
        (path / "1/model.onnx").touch()
    (path / file).write_bytes(data)
    return LocalFolder(str(path))


def model_config(file, data):
    with mock.patch.object(source, "read_environment", lambda *_: None):
        source.read_model(_folder(file, data), _SETTINGS)


def serve_yaml(data):
    parse_yaml(ServeOptions, data, "serve.yaml").over(ServeOptions())


def ovms_config(data):
    root = OvmsRoot(_folder("config.json", data).path("config.json"))
    root.names()
    for first, *_ in root._entries.values():
        root._resolve(convert(Entry, first, "config.json").base_path)


def requirements(data):
    with mock.patch.object(requirements_file, "os", _NO_FILES):
        requirements_file.read_requirements(_folder("needs.txt", data), "needs.txt")


def access_rules(data):
    """A header pattern, then a rule on each line."""
    pattern, *rules = data.decode(errors="surrogateescape").split("\n")
    given = {"http_header_forward_pattern": pattern, "http_restricted_api": rules}
    convert(Settings, given | {"model_repository": ["models"]}, "settings")


_CONFIGS = [
    'backend: "onnxruntime" max_batch_size: 4 version_policy { specific { versions: 1 } }'
    " instance_group { count: 2 kind: KIND_CPU }"
    ' parameters { key: "a" value { string_value: "\\x41" } }'
    " dynamic_batching { preferred_batch_size: 2 priority_levels: 2 default_priority_level: 1 }"
    ' model_warmup { name: "w" batch_size: 1'
    ' inputs { key: "X" value { data_type: 8 dims: 1 zero_data: true } } }' + io(),
    'backend: "onnxruntime" input { name: "X" data_type: 8 dims: 1 reshape { shape: [1, 1] } }'
    ' output { name: "Y" data_type: 8 dims: -1 } sequence_batching {'
    ' control_input { name: "S" control { kind: 0 int32_false_true: [0, 1] } }'
    ' control_input { name: "C" control { kind: 3 data_type: 5 } }'
    ' state { input_name: "I" output_name: "O" data_type: 8 dims: 1 } }',
    'ensemble_scheduling { step { model_name: "a" model_version: -1'
    ' input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }' + io(),
]
_OPTIONS = b"""\
num_replicas: auto
autoscaling_config: &a {min_replicas: 0, max_replicas: 0x10, upscale_delay_s: 1:30}
ray_actor_options:
  num_gpus: !!float 0.5
  runtime_env: {pip: r.txt, env_vars: {<<: *a, DAY: 2024-01-31, ON: !!bool yes}}
padding: {X: !!int 0}
trim: {Y: [1]}
"""
_OVMS = rb"""{"model_config_list": [
{"config": {"name": "a", "base_path": "s3://b/c", "batch_size": "1:8", "layout": "NHWC:NCHW"}},
{"config": {"name": "b", "shape": {"x": "(1,-1,2:3)", "y": [1]}, "plugin_config": {"N": 1},
"model_version_policy": "{\"latest\": {\"num_versions\": 2}}"}}],
"pipeline_config_list": [{"name": "p"}]}"""
_REQUIREMENTS = b"""\
--index-url 'https://example.invalid/simple' --pre
-f 1
left-pad[x]>=1.0,!=1.2.* ; python_version >= "3" and (os_name in 'posix')  # why
b @ https://example.invalid/b-1.0-py3-none-any.whl \\
  --hash=sha256:00
"""

_target = functools.partial(Target, refusal=LoadError)
TARGETS = {
    "pbtxt": _target(
        functools.partial(model_config, "config.pbtxt"), samples=list(map(str.encode, _CONFIGS))
    ),
    "yaml": _target(serve_yaml, samples=[_OPTIONS]),
    "ovms": _target(ovms_config, samples=[_OVMS]),
    "toml": _target(functools.partial(model_config, "config.toml"), samples=[TOML.encode()]),
    "requirements": _target(requirements, samples=[_REQUIREMENTS]),
    "rules": _target(
        access_rules, samples=[b"(?-i)x-(a|[b-c]){1,99}\nhealth,trace:key=${A}\nlogging:k=s"]
    ),
}
