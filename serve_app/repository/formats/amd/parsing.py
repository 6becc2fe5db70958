"""AMD's config, in TOML or in its own protobuf text."""

import re
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from google.protobuf import json_format

from serve_app.config.model_config import ConfigError, ConfigFile
from serve_app.core.errors import LoadError
from serve_app.core.protobuf import declare

_Config = declare(
    Config={
        "name": (1, "string"),
        "versions": (2, "string[]"),
        "platform": (3, "string"),
        "inputs": (4, "Tensor[]"),
        "outputs": (5, "Tensor[]"),
        "parameters": (6, "Entry[]"),
    },
    Tensor={"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "int32[]")},
    Entry={"key": (1, "string"), "value": (2, "Value")},
    Value={
        "bool_param": (1, "bool"),
        "int64_param": (2, "int64"),
        "string_param": (3, "string"),
        "double_param": (4, "double"),
    },
)["Config"]


class Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[Annotated[int, msgspec.Meta(ge=-1, lt=2**62)]] = []
    """The shape of one sample: the server adds the batch."""
    id: str = ""
    """In a chain, an input is fed by the earlier output that has the same id."""


class Stage(msgspec.Struct):
    name: str
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    id: str = ""
    """The model's file."""


class _Chain(msgspec.Struct):
    models: Annotated[list[Stage], msgspec.Meta(min_length=1)]


def parse(file: ConfigFile) -> tuple[list[Stage], list[str]]:
    """The models that an AMD config lists, and the keys in it that Manta does not know."""
    if "\0" in (file.text or ""):
        raise LoadError(f"{file.path}: this is not UTF-8 text")
    if file.path.endswith(".toml"):
        table = _toml(file)
    else:
        table = json_format.MessageToDict(file.parse_into(_Config()))
    try:
        parsed: Any = msgspec.convert(table, _Chain if "models" in table else Stage)
    except msgspec.ValidationError as error:
        raise file.locate(ConfigError(str(error), *_error_path(str(error)))) from None
    stages = parsed.models if isinstance(parsed, _Chain) else [parsed]
    return stages, list(dict.fromkeys(_unknown_keys(table, msgspec.to_builtins(parsed), "")))


def _toml(file: ConfigFile) -> dict[str, Any]:
    try:
        return tomllib.loads(file.text or "")
    except (ValueError, RecursionError) as error:
        found = re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", str(error), re.DOTALL)
        cause = f":{found[2]}:{found[3]}: {found[1]}" if found else f": {error}"
        raise LoadError(file.path + cause) from None


def _error_path(message: str) -> Iterator[str]:
    """From msgspec's `$.inputs[1].shape` to the words that lead there in the text."""
    for key, index in re.findall(r"\.(\w+)(?:\[(\d+)\])?", message.partition("`$")[2]):
        word = r"models(?=\s*\])" if key == "models" else key
        occurrences = int(index) + 1 if index and key != "shape" else 1
        yield from [word] * occurrences


def _unknown_keys(written: Any, read: Any, prefix: str) -> Iterator[str]:
    if isinstance(written, list):
        for item, read_item in zip(written, read, strict=True):
            yield from _unknown_keys(item, read_item, prefix)
    elif isinstance(written, dict):
        for key, value in written.items():
            if key in read:
                yield from _unknown_keys(value, read[key], f"{prefix}{key}.")
            else:
                yield prefix + key
