"""Other servers' formats. No module but this one imports `amd` or `ovms`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from serve_app.config.model_config import ConfigFile, ModelConfig
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.formats.amd import chains, finding, translating
from serve_app.repository.formats.ovms.folder import OvmsFolder
from serve_app.repository.formats.ovms.root import OvmsRoot
from serve_app.storage.folder import Folder, LocalFolder
from serve_app.storage.roots import Root, model_names


class Translation(NamedTuple):
    folder: Folder
    """The folder that holds the model's versions."""
    file: ConfigFile
    config: ModelConfig
    warnings: list[str]


def followed_roots(settings: Settings) -> list[Root]:
    """The repositories that are polled in every control mode, as their own server would."""
    return [OvmsRoot(str(settings.ovms_config))] if settings.ovms_config else []


def listing_at(path: str) -> Root | None:
    """The repository that a path names, if it is a JSON file that lists models."""
    lists = path.lower().endswith(".json") and not os.path.isdir(path)
    return OvmsRoot(os.path.abspath(path)) if lists else None


def list_models(root: Root) -> tuple[Root, list[str]]:
    """A repository's model names, chains' stages included, and a root with a folder for each."""
    if isinstance(root, OvmsRoot):
        return root, sorted(root.names())
    root = chains.with_stages(root)
    return root, model_names(root)


def public_names(root: Root) -> dict[str, str]:
    """What clients are told in place of each path that lies outside the repository."""
    return root.public_names() if isinstance(root, OvmsRoot) else {}


def translate(folder: Folder, triton_config: Callable[[], ConfigFile]) -> Translation | None:
    """Translate a model's config, or give None if it is Triton's, which `triton_config` reads."""
    if isinstance(folder, OvmsFolder):
        return Translation(folder, *folder.translate())
    found = finding.find(folder, folder.children(), triton_config())
    if found is None:
        return None
    folder, file = found
    return Translation(folder, file, *translating.translate(folder, file))


def is_model(folder: Folder) -> bool:
    """Whether a folder is another server's model, and not a repository that holds a namesake."""
    children = folder.children()
    found = finding.find(folder, children, ConfigFile(folder.location, None))
    if found is None:
        return False
    subfolders = [name for name in children if name.endswith("/") and not name.startswith(".")]
    return found[0] is folder or len(subfolders) == 1


def model_of_config(path: str) -> LocalFolder | None:
    """If a file is another server's config, its model's folder: the file alone says too little."""
    folder = LocalFolder(os.path.dirname(path))
    if finding.is_config(ConfigFile.of(path, Path(path).read_bytes())):
        return folder
    if path.endswith(".toml"):
        raise LoadError("this is no config of AMD Inference Server: it has no platform or models")
    return None
