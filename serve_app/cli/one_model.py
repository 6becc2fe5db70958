"""The argument MODEL of `manta tune` and `manta score`, which run a model themselves."""

import argparse
import os
from typing import Any

from serve_app.cli import flags
from serve_app.config.hub_source import is_hub_source
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository import single_model
from serve_app.storage.folder import LocalFolder

_SETTINGS = (
    *("model_repository", "load_model", "model_config_name", "model_defaults"),
    *("backend_directory", "backend_config", "model_cache_directory", "force_cpu"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "A model's file or folder, hf://ORG/NAME, or its name in --model-repository"
    parser.add_argument("target", metavar="MODEL", help=about)
    flags.add_settings(parser, _SETTINGS)


def locate(given: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The model's name, and the arguments of a `Server` that loads it. Raises LoadError."""
    name = given.target
    if not given.model_repository:
        try:
            (location,) = Settings(model=[name]).model
        except ValueError:
            raise LoadError(f"{name!r} is neither a path nor hf://ORG/NAME") from None
        location = location if is_hub_source(location) else os.path.abspath(location)
        folder = single_model.model_at(location)
        if folder is None:
            raise LoadError(f"{name} is not one model; name the folder of one")
        name = folder.name
        if isinstance(folder, LocalFolder):  # An ensemble's steps lie beside it.
            given.model_repository = [os.path.dirname(location)]
        else:
            given.model = [location]
    given.model_control_mode = "explicit"
    others = given.load_model or []
    given.load_model = others if "*" in others else [name, *others]
    settings = flags.read_flags(given)[0]
    return name, {field: getattr(settings, field) for field in settings.model_fields_set}
