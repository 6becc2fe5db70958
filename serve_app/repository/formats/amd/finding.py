"""Telling AMD's config from Triton's, and from a TOML file that is a model's own business."""

import re
from dataclasses import dataclass
from pathlib import Path

from serve_app.config.model_config import CONFIG_FILE, ConfigFile
from serve_app.core.errors import LoadError
from serve_app.storage.folder import Folder, Stamp, versions_among

_TOML = re.compile(r"^\s*(platform\s*=|\[\[\s*(models|inputs)\s*\]\])", re.MULTILINE)
_PBTXT = re.compile(r"^[^#\n]*\bdatatype\s*:", re.MULTILINE)


@dataclass(frozen=True)
class NestedFolder(Folder):
    """A model that lies in NAME/NAME, as KServe's downloads leave it, presented as NAME."""

    outer: Folder

    def path(self, relative: str) -> str:
        return self.outer.path(f"{self.name}/{relative}")

    def children(self, relative: str = "") -> set[str]:
        return self.outer.children(f"{self.name}/{relative}".rstrip("/"))

    def stamps(self) -> dict[str, Stamp]:
        prefix = f"{self.name}/"
        inside = {k: v for k, v in self.outer.stamps().items() if k.startswith(prefix)}
        return {k.removeprefix(prefix): v for k, v in inside.items() if k != prefix}

    def read(self, relative: str) -> bytes:
        return self.outer.read(f"{self.name}/{relative}")

    def localize(self, cache: Path, version: int, holder: object = None) -> Path:
        return self.outer.localize(cache, version, holder) / self.name

    def on_disk(self) -> Folder | None:
        return self if self.outer.on_disk() else None


def find(
    folder: Folder, children: set[str], triton: ConfigFile
) -> tuple[Folder, ConfigFile] | None:
    """Find AMD's config and its folder. None if `triton`, the file Triton reads, is Triton's."""
    if triton.text is not None and not _is_pbtxt(triton):
        return None
    if file := _config_in(folder, children):
        return folder, file
    if f"{folder.name}/" in children and not versions_among(children):
        inner = NestedFolder(folder.location, folder)
        if file := _config_in(inner, inner.children()):
            return inner, file
    return None


def is_config(file: ConfigFile) -> bool:
    if not file.path.endswith(".toml"):
        return _is_pbtxt(file)
    return bool(_TOML.search((file.text or "").replace("\0", "")))  # So UTF-16 gets its error.


def _config_in(folder: Folder, children: set[str]) -> ConfigFile | None:
    """AMD's config among a folder's children. It can have any name, and TOML comes first."""
    for suffix in (".toml", ".pbtxt"):
        names = sorted(name for name in children if name.endswith(suffix) and name[0] != ".")
        files = {name: folder.read_config(name) for name in names}
        names = [name for name in names if is_config(files[name])]
        if not names or _is_python(folder, children):
            continue
        if (usual := f"config{suffix}") in names:
            return files[usual]
        if len(names) > 1:
            raise LoadError(f"{folder.location} has the configs {names}: name one {usual}")
        return files[names[0]]
    return None


def _is_python(folder: Folder, children: set[str]) -> bool:
    versions = map(str, versions_among(children))
    return CONFIG_FILE not in children and any("model.py" in folder.children(v) for v in versions)


def _is_pbtxt(file: ConfigFile) -> bool:
    if not _PBTXT.search(file.text or ""):
        return False
    try:
        file.parse()
    except LoadError:
        # `datatype` may be a slip for Triton's `data_type`.
        return not re.search(r"^\s*(input|output)\s*[:\[{]", file.text or "", re.MULTILINE)
    return False
