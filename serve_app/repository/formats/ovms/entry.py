"""OVMS's JSON files, and the translation of one model's entry into Triton's config."""

import json
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from serve_app.config.model_config import Group, ModelConfig
from serve_app.config.strict import StrictModel, explain
from serve_app.core.errors import LoadError, quote

T = TypeVar("T", bound=StrictModel)

_SIZE = re.compile(r"-1|([1-9]\d{0,8})|(\d{1,9}):([1-9]\d{0,8})", re.ASCII)
_LAYOUT = re.compile(r"[A-Z?.]+(:[A-Z?.]+)?")
_Version = Annotated[PositiveInt, Field(lt=2**31)]
MAX_NIREQ = 256
"""The most instances of a model, since each is a thread."""
_DEFAULT_NIREQ = 2  # One request is decoded and copied while another runs.
# OpenVINO has dropped these names, and OVMS still takes them.
_RENAMED = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
    "CPU_BIND_THREAD": "ENABLE_CPU_PINNING",
}


def parse(form: type[T], data: bytes, path: str) -> T:
    try:
        value = json.loads(data)  # Given bytes, it knows a BOM, and UTF-16.
    except json.JSONDecodeError as error:
        raise LoadError(f"{path}:{error.lineno}:{error.colno}: invalid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path}: this is not JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path}: this is not a JSON object")
    return convert(form, value, path)


def convert(form: type[T], value: Any, place: str) -> T:
    try:
        return form.model_validate(value)
    except pydantic.ValidationError as error:
        # A setting that names no tensor has the empty name, which leaves a stray dot.
        raise LoadError(f"{place}: {explain(error).replace('.: ', ': ')}") from None
    except RecursionError:
        raise LoadError(f"{place}: a value is nested too deeply") from None


def _unquoted(value: Any) -> Any:
    """Parse an object that is written in a string, as it is on OVMS's command line."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    return value or {}


def _by_tensor(value: Any) -> Any:
    """A setting by tensor name. A value that names no tensor is kept under the empty name."""
    value = _unquoted(value)
    return value if isinstance(value, dict) else {"": value}


def _size(value: Any) -> str:
    """One dimension's size or range, in OpenVINO's notation."""
    found = _SIZE.fullmatch(str(value).replace(" ", ""))
    if not found or (found[2] and int(found[2]) > int(found[3])):
        raise ValueError(f"{quote(value)} is not a size such as 8, -1 or 1:8")
    return found[0].replace(":", "..")


def _batch_size(value: Any) -> str:
    text = str(value).strip().lower()
    if text in ("", "0"):
        return ""
    return "-1" if text == "auto" else _size(value)


def _shape(value: Any) -> str:
    text = str(value).strip()
    if text.lower() == "auto":
        return "auto"
    if text[:1] + text[-1:] not in ("()", "[]"):
        raise ValueError(f"{quote(value)} is neither auto nor a shape such as (1,3,-1,200:300)")
    sizes = value if isinstance(value, list) else text[1:-1].split(",")
    return f"[{','.join(map(_size, sizes))}]"


def _layout(value: Any) -> str:
    text = str(value).replace(" ", "").upper()
    if not (isinstance(value, str) and _LAYOUT.fullmatch(text)):
        raise ValueError(f"{quote(value)} is not a layout such as NHWC or NHWC:NCHW")
    return text


class _All(StrictModel):
    pass


class _Latest(StrictModel):
    num_versions: _Version = 1


class _Specific(StrictModel):
    versions: list[_Version]


class Policy(StrictModel):
    all: _All | None = None
    latest: _Latest | None = None
    specific: _Specific | None = None

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if len(self.model_fields_set) > 1:
            raise ValueError("give only one of all, latest and specific")
        return self


_Shapes = dict[str, Annotated[str, BeforeValidator(_shape)]]
_Layouts = dict[str, Annotated[str, BeforeValidator(_layout)]]
_Plugin = dict[str, bool | int | float | str]
# Marks for the keys that Manta does not act on. To ignore a refused one would give wrong answers.
_REFUSED = object()
_IGNORED = object()


class Entry(StrictModel):
    name: str
    base_path: Annotated[str, Field(pattern=r"^[^\x00]*$")] = ""
    model_version_policy: Annotated[Policy, BeforeValidator(_unquoted)] = Policy()
    batch_size: Annotated[str, BeforeValidator(_batch_size)] = ""
    shape: Annotated[_Shapes, BeforeValidator(_by_tensor)] = Field(default_factory=dict)
    layout: Annotated[_Layouts, BeforeValidator(_by_tensor)] = Field(default_factory=dict)
    plugin_config: Annotated[_Plugin, BeforeValidator(_unquoted)] = Field(default_factory=dict)
    nireq: NonNegativeInt = 0
    target_device: str = "CPU"

    stateful: Annotated[bool, _REFUSED] = False
    low_latency_transformation: Annotated[bool, _REFUSED] = False
    custom_loader_options: Annotated[Any, _REFUSED] = None
    mean: Annotated[Any, _REFUSED] = None
    scale: Annotated[Any, _REFUSED] = None
    color_format: Annotated[Any, _REFUSED] = None
    precision: Annotated[Any, _REFUSED] = None
    graph_path: Annotated[Any, _REFUSED] = None
    subconfig: Annotated[Any, _REFUSED] = None

    allow_cache: Annotated[Any, _IGNORED] = None
    idle_sequence_cleanup: Annotated[Any, _IGNORED] = None
    max_sequence_number: Annotated[Any, _IGNORED] = None

    @model_validator(mode="after")
    def _is_served(self) -> Self:
        if refused := [key for key in _marked(_REFUSED) if getattr(self, key)]:
            raise ValueError(f"Manta does not serve a model with {' or '.join(refused)}")
        return self

    def to_config(self) -> ModelConfig:
        """Triton's config. It has no tensors and no file name, as those vary by version."""
        policy = self.model_version_policy.model_dump(exclude_none=True)
        config = ModelConfig(name=self.name, version_policy=policy)
        # target_device names OpenVINO's devices, which are not the GPUs that Ray hands out.
        config.instance_group.add(kind=Group.KIND_CPU, count=min(_nireq(self), MAX_NIREQ))
        for key, value in _parameters(self).values():
            config.parameters[key].string_value = value
        return config

    def needing_openvino(self) -> list[str]:
        """The keys set in this entry that no runtime but OpenVINO can act on."""
        return list(_parameters(self))

    def warnings(self) -> Iterator[str]:
        for key in _marked(_IGNORED):
            if key in self.model_fields_set:
                yield f"{key} has no effect in Manta"
        if self.shape and self.batch_size:
            yield "batch_size has no effect, since shape is given"
        if self.nireq > MAX_NIREQ:
            yield f"nireq is lowered to {MAX_NIREQ}; further requests wait in the queue"


def _marked(mark: object) -> list[str]:
    return [key for key, field in Entry.model_fields.items() if mark in field.metadata]


class Mapping(StrictModel):
    """A version's `mapping_config.json`: the names that clients use, by the model's own."""

    inputs: dict[str, str] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(default_factory=dict)


def _parameters(entry: Entry) -> dict[str, tuple[str, str]]:
    """The backend's parameter for each key that is set."""
    device = entry.target_device.strip().upper()
    by_key = {
        "shape": ("INPUT_SHAPES", entry.shape),
        "batch_size": ("BATCH_SIZE", "" if entry.shape else entry.batch_size),
        "layout": ("LAYOUTS", entry.layout),
        "plugin_config": ("PLUGIN_CONFIG", _properties(entry)),
        "target_device": ("TARGET_DEVICE", "" if device == "CPU" else device),
    }
    return {
        key: (parameter, value if isinstance(value, str) else json.dumps(value))
        for key, (parameter, value) in by_key.items()
        if value
    }


def _properties(entry: Entry) -> _Plugin:
    found = {_RENAMED.get(key, key): value for key, value in entry.plugin_config.items()}
    streams = str(found.get("NUM_STREAMS"))
    if streams.endswith("_THROUGHPUT_AUTO"):
        del found["NUM_STREAMS"]
        found.setdefault("PERFORMANCE_HINT", "THROUGHPUT")
    elif streams == "CPU_THROUGHPUT_NUMA":
        found["NUM_STREAMS"] = "NUMA"
    if found.get("ENABLE_CPU_PINNING") in ("NUMA", "HYBRID_AWARE"):
        found["ENABLE_CPU_PINNING"] = "YES"
    return found


def _nireq(entry: Entry) -> int:
    """The number of instances: `nireq`, or by default enough to keep every stream busy."""
    properties = _properties(entry)
    streams = str(properties.get("NUM_STREAMS", ""))
    if streams.isascii() and streams.isdigit():
        enough = int(streams[:9])
    elif streams or "THROUGHPUT" in str(properties.get("PERFORMANCE_HINT")):
        enough = os.cpu_count() or 1
    else:
        enough = 0
    return entry.nireq or max(enough, _DEFAULT_NIREQ)
