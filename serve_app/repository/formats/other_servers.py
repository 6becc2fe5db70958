"""Other servers' formats. No module but this one imports `amd` or `ovms`."""

import os
from collections.abc import Callable
from typing import NamedTuple

from serve_app.config.model_config import ConfigFile, ModelConfig
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.formats.amd import chains, finding, translating
from serve_app.repository.formats.ovms.folder import OvmsFolder
from serve_app.repository.formats.ovms.root import OvmsRoot
from serve_app.storage.folder import Folder, LocalFolder
from serve_app.storage.roots import Root, model_names


class Contents(NamedTuple):
    root: Root
    """It has a folder for each of the names."""
    names: list[str]
    public_names: dict[str, str]
    """What clients are told in place of the paths that lie outside it."""


class Translation(NamedTuple):
    folder: Folder
    """The one that has the model's versions."""
    file: ConfigFile
    config: ModelConfig
    warnings: list[str]


def followed_roots(settings: Settings) -> list[Root]:
    """Those whose changes are followed in every mode, as their own server would."""
    return [OvmsRoot(str(settings.ovms_config))] if settings.ovms_config else []


def listing_at(path: str) -> Root | None:
    """The repository, if the path is of a file that lists models."""
    lists = path.lower().endswith(".json") and not os.path.isdir(path)
    return OvmsRoot(os.path.abspath(path)) if lists else None


def contents(root: Root) -> Contents:
    if isinstance(root, OvmsRoot):
        return Contents(root, sorted(root.names()), root.public_names())
    root = chains.with_stages(root)
    return Contents(root, model_names(root), {})


def translate(folder: Folder, own: Callable[[], ConfigFile]) -> Translation | None:
    """None for a model in Triton's format. `own` reads the config that Triton would."""
    if isinstance(folder, OvmsFolder):
        place, config, warnings = folder.description()
        return Translation(folder, ConfigFile(place, ""), config, warnings)
    found = finding.find(folder, folder.children(), own())
    return Translation(*found, *translating.translate(*found)) if found else None


def is_model(folder: Folder) -> bool:
    """Whether it has another server's config, and is not a repository with a namesake in it."""
    children = folder.children()
    found = finding.find(folder, children, ConfigFile(folder.location, None))
    if found is None or found[0] is folder:
        return found is not None
    return sum(name.endswith("/") and name[0] != "." for name in children) == 1


def model_of_config(path: str) -> LocalFolder | None:
    """The model's folder, if the file is another server's config, which says too little alone."""
    folder, name = LocalFolder(os.path.dirname(path)), os.path.basename(path)
    if finding.is_config(ConfigFile.of(path, folder.read(name))):
        return folder
    if name.endswith(".toml"):
        raise LoadError("this is no config of AMD Inference Server: it has no platform or models")
    return None
