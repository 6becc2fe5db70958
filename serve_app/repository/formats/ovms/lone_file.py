"""A `base_path` that is a model's file, presented as a folder that holds it as version 1."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from serve_app.core.errors import LoadError
from serve_app.repository.formats.ovms.folder import MAPPING_FILE, SAVED_MODEL, SUFFIXES
from serve_app.storage.folder import ListedFolder, LocalFolder, Stamp


@dataclass(frozen=True)
class LoneFile(ListedFolder):
    def path(self, relative: str) -> str:
        return os.path.join(os.path.dirname(self.location), relative.partition("/")[2])

    def read(self, relative: str) -> bytes:
        return Path(self.path(relative)).read_bytes()

    def download(self, relative: str, target: Path) -> None:
        shutil.copyfile(self.path(relative), target)


def open_file(location: str) -> LoneFile:
    """With what belongs to it, but not the other models that lie beside it."""
    file = Path(location)
    if file.suffix == ".pdiparams":
        file = file.with_suffix(".pdmodel")
    if file.suffix not in SUFFIXES:
        raise LoadError(f"it is neither a folder nor a file ending in {', '.join(SUFFIXES)}")
    if file.name == SAVED_MODEL:
        stamps = LocalFolder(str(file.parent)).stamps()
        stamps = {k: v for k, v in stamps.items() if k == file.name or not k.endswith(SUFFIXES)}
    else:
        stamps = {
            path.name: Stamp.of(path.stat())
            for path in file.parent.iterdir()
            if _belongs(path.name, file) and path.is_file()
        }
    return LoneFile(location, {f"1/{name}": stamp for name, stamp in stamps.items()})


def _belongs(name: str, file: Path) -> bool:
    holds_weights = name.startswith(f"{file.stem}.") and not name.endswith(SUFFIXES)
    return holds_weights or name in (file.name, MAPPING_FILE)
