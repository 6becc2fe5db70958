"""The model repositories: which folders each holds."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from serve_app.config.model_config import CONFIG_FILE
from serve_app.config.store_url import is_url, parse_url
from serve_app.core.errors import LoadError
from serve_app.storage.folder import IGNORED, Folder, LocalFolder, is_folder

_NO_MODELS = {
    *(IGNORED, "lost+found", "__MACOSX", "$RECYCLE.BIN", "System Volume Information"),
    *("@eaDir", "#recycle", "#snapshot", "~snapshot"),
}
"""Folders that file systems, archivers and file servers leave behind."""


class Root(Protocol):
    """A model repository. Its methods may block, and raise LoadError if it cannot be read."""

    @property
    def location(self) -> str: ...

    def names(self) -> list[str]:
        """The names of the folders directly within the repository."""

    def folder(self, name: str) -> Folder:
        """The folder of one model, as it is now."""


@dataclass(frozen=True)
class LocalRoot:
    location: str

    def names(self) -> list[str]:
        root = Path(self.location)
        try:
            names = [entry.name for entry in os.scandir(root) if is_folder(entry)]
            is_model = is_one_model(root)
        except (FileNotFoundError, NotADirectoryError):
            why = "is not a folder" if root.exists() else "does not exist"
            raise LoadError(f"the model repository {root} {why}") from None
        except OSError as error:
            raise LoadError(f"the model repository {root} cannot be read: {error}") from None
        if is_model:
            raise LoadError(f"{root} is one model; the repository is the folder that holds it")
        return names

    def folder(self, name: str) -> Folder:
        return LocalFolder(os.path.join(self.location, name))


def is_one_model(folder: Path) -> bool:
    """Whether a folder has a config or a version with files, and no subfolder that is a model."""
    versions = _versions(folder)
    has_config = os.path.isfile(folder / CONFIG_FILE)
    if has_config and versions:
        return True
    if not (has_config or any(any(version.glob("*")) for version in versions)):
        return False
    subfolders = folder.glob("[!.]*/")
    return not any(os.path.isfile(each / CONFIG_FILE) or _versions(each) for each in subfolders)


def _versions(folder: Path) -> list[Path]:
    return [each for each in folder.glob("[0-9]*/") if each.name.isdigit()]


def open_root(location: str) -> Root:
    """The repository at a path or URL, not yet read. Raises LoadError for a malformed URL."""
    if not is_url(location):
        return LocalRoot(location)
    url = parse_url(location)
    from serve_app.storage.remote import RemoteRoot  # Only its users pay for obstore.

    return RemoteRoot(url.location)


def model_names(root: Root) -> list[str]:
    return sorted(
        name for name in root.names() if not name.startswith(".") and name not in _NO_MODELS
    )
