"""What each path given to `manta check` is: a repository, a model's folder, or a lone config."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.config.model_config import CONFIG_FILE
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.formats import other_servers
from serve_app.storage.folder import LocalFolder
from serve_app.storage.roots import Root, is_one_model, model_names, open_root


@dataclass
class Given:
    roots: dict[str, Root] = field(default_factory=dict)
    """By their locations, so that none counts twice."""
    models: list[LocalFolder] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    faults: dict[str, LoadError] = field(default_factory=dict)


def sort_paths(paths: list[str], settings: Settings) -> Given:
    given = Given()
    listings = {root.location: root for root in other_servers.followed_roots(settings)}
    for path in [*paths, *listings]:
        folder = LocalFolder(os.path.abspath(path))
        try:
            if listing := listings.get(path) or other_servers.listing_at(path):
                if not listing.names():
                    raise LoadError("this file lists no model")
                given.roots[listing.location] = listing
            elif os.path.isfile(path):
                if model := other_servers.model_of_config(folder.location):
                    given.models.append(model)
                else:
                    given.configs.append(path)
            elif os.path.isdir(path) and _is_model(folder):
                given.models.append(folder)
            else:
                root = _repository(path)
                given.roots[root.location] = root
        except (LoadError, OSError) as error:
            given.faults[path] = LoadError(str(error))
    return given


def _is_model(folder: LocalFolder) -> bool:
    path = Path(folder.location)
    return (path / CONFIG_FILE).is_file() or is_one_model(path) or other_servers.is_model(folder)


def _repository(path: str) -> Root:
    try:
        (location,) = Settings.model_validate({"model_repository": path}).model_repository
    except ValueError:
        raise LoadError("this is neither a path nor the URL of a repository") from None
    if not model_names(root := open_root(location)):
        raise LoadError("this folder holds no model")
    return root
