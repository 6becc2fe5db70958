"""What the backend needs of a model in any of PyTorch's formats."""

import abc
import re
from typing import Any

from serve_app.config.hidden_tensors import batch_inputs
from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code, RequestError
from serve_app.core.tensors import Array

_INDEXED = re.compile(r".*?__([0-9]+)")


class Program(abc.ABC):
    def complete(self, config: ModelConfig) -> None:  # noqa: B027
        """Most formats record neither shapes nor datatypes."""

    @abc.abstractmethod
    def bind(self, config: ModelConfig) -> None:
        """Find the config's inputs and outputs in the model, or raise ConfigError."""

    @abc.abstractmethod
    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Any]:
        """The named outputs, as the model gives them."""


def input_names(config: ModelConfig) -> list[str]:
    return [*(entry.name for entry in config.input), *batch_inputs(config)]


def positions(names: list[str]) -> dict[str, int]:
    """By `name__index` if every name has that form, and otherwise by order."""
    indexed = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    return indexed if len(indexed) == len(names) else {name: i for i, name in enumerate(names)}


def wrong_output(name: str, cause: str) -> RequestError:
    return RequestError(f"output {name!r} {cause}", Code.INTERNAL)
