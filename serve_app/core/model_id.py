"""What tells one model from another."""

from collections.abc import Collection
from typing import NamedTuple


class ModelId(NamedTuple):
    name: str
    namespace: str = ""
    """With model_namespacing, its repository."""

    def __str__(self) -> str:
        return f"{self.namespace}::{self.name}" if self.namespace else self.name

    def label(self, version: int | str) -> str:
        """What stands for one of its versions among a request's callers."""
        return f"{self}:{version}"


def candidates(name: str, namespace: str | None, known: Collection[ModelId]) -> list[ModelId]:
    """What a name can mean: the model in the asker's own namespace, or else each of that name."""
    if namespace is not None and ModelId(name, namespace) in known:
        return [ModelId(name, namespace)]
    return [id for id in known if id.name == name]
