"""`config.pbtxt`: reading it, and filling in Triton's defaults.

Triton's own `ModelConfig` message is Manta's internal config. It comes from `tritonclient`, which
models import too: a second copy of the `inference.*` messages would clash with that one.
"""

import copyreg
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from serve_app.errors import LoadError

ModelConfig: TypeAlias = model_config_pb2.ModelConfig
Group: TypeAlias = model_config_pb2.ModelInstanceGroup

CONFIG_FILE = "config.pbtxt"


def _unpickle(data: bytes) -> ModelConfig:
    return ModelConfig.FromString(data)


# The generated class names a module that cannot be imported, which defeats plain pickling.
copyreg.pickle(
    ModelConfig, lambda config: (_unpickle, (config.SerializeToString(deterministic=True),))
)


class ConfigError(LoadError):
    """A fault in a config. `path` leads to it: patterns for field names, and names in quotes."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path

    def located(self, file: Path) -> LoadError:
        """The same fault, under the file's name and line."""
        if not file.is_file():
            return LoadError(f"{file.parent} has no {file.name}, and {self}")
        text = re.sub(r"#.*", "", _read(file))
        position, line = -1, ""
        for step in self.path:
            word = rf"[\"']{re.escape(step[1:-1])}[\"']" if step[0] == '"' else rf"\b{step}\b"
            if found := re.compile(word).search(text, position + 1):
                position = found.start()
                line = ":" + str(text.count("\n", 0, position) + 1)
        return LoadError(f"{file}{line}: {self}")


class Format(NamedTuple):
    backend: str
    platform: str
    filename: str


# In the order in which Triton looks for them.
_FORMATS = (
    Format("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    Format("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    Format("tensorrt", "tensorrt_plan", "model.plan"),
    Format("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    Format("openvino", "", "model.xml"),
    Format("pytorch", "pytorch_libtorch", "model.pt"),
    Format("python", "", "model.py"),
)


def datatype_of(entry: Any) -> str:
    """The protocol's name for the `data_type` of an input or output."""
    name: str = model_config_pb2.DataType.Name(entry.data_type)
    return "BYTES" if name == "TYPE_STRING" else name.removeprefix("TYPE_")


def data_type_for(datatype: str) -> int:
    """The reverse of `datatype_of`."""
    name = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
    return int(model_config_pb2.DataType.Value(name))


def _read(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")  # Comments come in any encoding.


def parse_config(file: Path) -> ModelConfig:
    text = _read(file)
    if "\0" in text:
        raise LoadError(f"{file}: this is not UTF-8 text")
    try:
        return text_format.Parse(text, ModelConfig())
    except text_format.ParseError as error:
        place = f":{error.GetLine()}:{error.GetColumn()}" if error.GetLine() else ""
        cause = re.sub(r"^\d+(:\d+)? : ", "", str(error))
        raise LoadError(f"{file}{place}: {cause[-500:]}") from None


def choose_backend(config: ModelConfig, files: set[str]) -> None:
    """Fill in backend, platform and file name, from one another or from a version's `files`."""
    if config.HasField("ensemble_scheduling") and not config.backend:
        config.platform = config.platform or "ensemble"
    if config.platform == "ensemble":
        return
    if config.backend:
        matches = [known for known in _FORMATS if known.backend == config.backend]
    elif config.platform:
        matches = [known for known in _FORMATS if known.platform == config.platform]
    else:
        names = {config.default_model_filename} if config.default_model_filename else files
        matches = [known for known in _FORMATS if known.filename in names]
    if not matches:
        return
    known = next((match for match in matches if match.platform == config.platform), matches[0])
    if known.platform and config.platform not in ("", known.platform):
        raise ConfigError(
            f"platform {config.platform!r} does not go with backend {config.backend!r}", "platform"
        )
    config.backend = known.backend
    config.platform = config.platform or known.platform
    config.default_model_filename = config.default_model_filename or known.filename


def apply_defaults(config: ModelConfig) -> None:
    """Fill in what Triton does, except for what depends on the cluster's GPUs."""
    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = 1_000_000
    for owner, field in ((config, "dynamic_batching"), (sequences, "oldest")):
        sizes = getattr(owner, field).preferred_batch_size
        if owner.HasField(field) and config.max_batch_size > 0 and not sizes:
            sizes.append(config.max_batch_size)
    if config.HasField("ensemble_scheduling"):
        return
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(name):
            getattr(config.optimization, name).enable = True
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
