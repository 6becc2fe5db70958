"""Pieces of configs that the tests of several backends use."""

import shutil
from pathlib import Path

from serve_app.backends.base import Context, Device
from serve_app.config.model_config import ConfigFile

HAS_GPU = shutil.which("nvidia-smi") is not None
WAIT = "dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"


def parameters(**values):
    entry = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
    return "".join(entry.format(*pair) for pair in values.items())


def accelerator(name, side="gpu", **values):
    given = "".join(f' parameters {{ key: "{k}" value: "{v}" }}' for k, v in values.items())
    entry = f'{side}_execution_accelerator {{ name: "{name}" {given} }}'
    return f"optimization {{ execution_accelerators {{ {entry} }} }}"


def context(*parts, kind="CPU", settings=()):
    """For a device that this machine may lack."""
    config = ConfigFile("", "").parse()
    for part in parts:
        config.MergeFrom(ConfigFile("", part).parse())
    return Context(config, Path(), 1, Device(kind, ("m_0",)), dict(settings), None)
