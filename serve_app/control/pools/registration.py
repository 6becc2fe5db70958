"""What a pool knows of a loaded version, whether or not that is resident."""

import copy
import pickle
from dataclasses import dataclass, field
from typing import Self

from serve_app.backends.base import Device
from serve_app.config.model_config import ConfigError, ModelConfig, apply_defaults, runs_on
from serve_app.config.validation import validate_complete
from serve_app.core.model_id import ModelId
from serve_app.repository.source import ModelSource


@dataclass(frozen=True)
class Registration:
    load_id: str
    id: ModelId
    version: int
    device: Device
    on_demand: bool
    runtime: str
    pickled_source: bytes = field(repr=False)
    """A fraction of the size of the objects, which counts with thousands of models."""

    @classmethod
    def of(cls, load_id: str, source: ModelSource, version: int, device: Device) -> Self:
        runtime, pickled = runs_on(source.config), pickle.dumps(source)
        return cls(load_id, source.id, version, device, source.on_demand, runtime, pickled)

    def source(self) -> ModelSource:
        source: ModelSource = pickle.loads(self.pickled_source)
        return source


def config_without_loading(source: ModelSource) -> ModelConfig | None:
    """The config to serve until the first request. None if only a load can give it."""
    lists_tensors = source.config.input and source.config.output
    if not (source.on_demand and lists_tensors) or source.folder.lists_no_tensors:
        return None
    config = copy.deepcopy(source.config)
    try:
        apply_defaults(config)
        validate_complete(config)
    except ConfigError:
        return None
    return config
