"""Git LFS pointers: what a clone made without Git LFS has in place of each large file."""

import contextlib

from serve_app.core.errors import LoadError
from serve_app.storage.folder import Folder, of_other_version

_START = b"version https://git-lfs.github.com/spec/"
_MAX_BYTES = 300


def pointers(folder: Folder, version: int) -> dict[str, str]:
    """An error message for each Git LFS pointer that this version may read, by its path."""
    found = {}
    with contextlib.suppress(OSError):
        for path, stamp in sorted(folder.stamps().items()):
            if len(_START) < stamp.size <= _MAX_BYTES and not of_other_version(path, version):
                with contextlib.suppress(OSError):
                    if folder.read(path).startswith(_START):
                        cause = "is a Git LFS pointer, not the file itself: run `git lfs pull`"
                        found[path] = f"{folder.path(path)} {cause}"
    return found


def explain(error: LoadError, folder: Folder, version: int) -> LoadError:
    """A failed load's error, with the pointer that may be its cause."""
    causes = pointers(folder, version)
    if not causes:
        return error
    in_version = [path for path in causes if path.startswith(f"{version}/")]
    first = (in_version or list(causes))[0]
    return LoadError(f"{causes[first]}; {error}")
