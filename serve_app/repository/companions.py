"""The files that a model's file needs, in a folder that holds other things too."""

import functools
import os
import re
from pathlib import Path

from serve_app.config.model_config import format_of
from serve_app.storage.fingerprints import identity
from serve_app.storage.folder import LocalFolder, stays_inside

_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12(?=([\x80-\xff]?[\x01-\x7f])(.{1,1024}))", re.S)
"""The entry in which an ONNX tensor names its file, at any depth: then a length, and the name."""
_CHUNK_BYTES, _OVERLAP_BYTES = 16 * 2**20, 2048


def of(file: Path) -> set[str]:
    """Their paths from the file's folder. Those of folders end in /."""
    known = format_of(file.name)
    if known is None or not file.is_file():
        return set()
    if known.backend == "onnxruntime":
        named = _external_data(file, identity(file.stat()))
        return {path for path in named if os.path.isfile(file.parent / path)}
    if known.backend not in ("python", "sklearn"):
        return set()
    beside = LocalFolder(str(file.parent)).children()
    code = file.read_text(errors="replace") if known.backend == "python" else ""
    return {name for name in beside if _is_module(file.parent / name) or _names(code, file, name)}


def _is_module(path: Path) -> bool:
    return os.path.isfile(path if path.suffix == ".py" else path / "__init__.py")


def _names(code: str, file: Path, name: str) -> bool:
    """Whether code imports what lies beside it, or has its name in a string, as part of a path."""
    word = re.escape(name.rstrip("/"))
    found = re.search(rf"""["'/]{word}["'/]|\b(from|import) {word}\b""", code)
    return bool(found) and os.path.exists(file.parent / name)


@functools.lru_cache(maxsize=256)
def _external_data(file: Path, identity: str) -> frozenset[str]:
    """A search, since a parse would hold all of the weights in memory."""
    found = set()
    with file.open("rb") as opened:
        for start in range(0, file.stat().st_size, _CHUNK_BYTES):
            opened.seek(start)
            for varint, rest in _EXTERNAL_DATA.findall(opened.read(_CHUNK_BYTES + _OVERLAP_BYTES)):
                length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
                found.add(os.path.normpath(os.fsdecode(rest[:length])))
    return frozenset(filter(stays_inside, found))
