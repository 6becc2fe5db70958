"""One model's entry in `model_config_list`."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from serve_app.config.strict import StrictModel
from serve_app.core.errors import quote

_SIZE = re.compile(r"-1|([1-9]\d{0,8})|(\d{1,9}):([1-9]\d{0,8})", re.ASCII)
_LAYOUT = re.compile(r"[A-Z?.]+(:[A-Z?.]+)?")
_Version = Annotated[PositiveInt, Field(lt=2**31)]


def _unquoted(value: Any) -> Any:
    """An object may be written in a string, as it is on that server's command line."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("{") else value or {}


def _by_tensor(value: Any) -> Any:
    """One that names no tensor is kept under the empty name."""
    value = _unquoted(value)
    return value if isinstance(value, dict) else {"": value}


def _size(value: Any) -> str:
    """In OpenVINO's notation."""
    found = _SIZE.fullmatch(str(value).replace(" ", ""))
    if not found or (found[2] and int(found[2]) > int(found[3])):
        raise ValueError(f"{quote(value)} is not a size such as 8, -1 or 1:8")
    return found[0].replace(":", "..")


def _batch_size(value: Any) -> str:
    text = str(value).strip().lower()
    return "" if text in ("", "0") else _size(-1 if text == "auto" else value)


def _shape(value: Any) -> str:
    text = str(value).strip()
    if text.lower() == "auto":
        return "auto"
    if text[:1] + text[-1:] not in ("()", "[]"):
        raise ValueError(f"{quote(value)} is neither auto nor a shape such as (1,3,-1,200:300)")
    return f"[{','.join(map(_size, value if isinstance(value, list) else text[1:-1].split(',')))}]"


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
_REFUSED = object()
"""Marks a key without which the answers would be wrong."""
_IGNORED = object()
"""Marks a key without which they are the same."""


class Entry(StrictModel):
    name: str
    base_path: Annotated[str, Field(pattern=r"^[^\x00]*$")] = ""
    model_version_policy: Annotated[Policy, BeforeValidator(_unquoted)] = Policy()
    batch_size: Annotated[str, BeforeValidator(_batch_size)] = ""
    shape: Annotated[_Shapes, BeforeValidator(_by_tensor)] = Field(default_factory=dict)
    layout: Annotated[_Layouts, BeforeValidator(_by_tensor)] = Field(default_factory=dict)
    plugin_config: Annotated[dict[str, bool | int | float | str], BeforeValidator(_unquoted)] = (
        Field(default_factory=dict)
    )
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
        if given := [key for key in _marked(_REFUSED) if getattr(self, key)]:
            raise ValueError(f"Manta does not serve a model with {' or '.join(given)}")
        return self


def _marked(mark: object) -> list[str]:
    return [key for key, field in Entry.model_fields.items() if mark in field.metadata]


IGNORED = _marked(_IGNORED)


class Mapping(StrictModel):
    """A version's `mapping_config.json`: the names that clients use, by the model's own."""

    inputs: dict[str, str] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(default_factory=dict)
