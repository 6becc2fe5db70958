"""Links from around a model's copy to what lies around its folder, for paths such as ../common."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

_MOST_LINKS = 200


def link(folder: Path, into: Path, only: Callable[[str], bool] = bool) -> None:
    """Link into a folder of a copy those entries of a real folder that it lacks."""
    try:
        names = _names(folder, folder.stat().st_ctime_ns)
    except OSError:
        return  # If the model needs them, its load will say so.
    for name in set(filter(only, names)) - set(os.listdir(into)):
        with contextlib.suppress(FileExistsError):  # Another replica was first.
            os.symlink(f"{folder}/{name}", f"{into}/{name}")


@functools.lru_cache(maxsize=64)
def _names(folder: Path, changed_at: int) -> list[str]:
    """Thousands of models cannot each link to all the others, so what is no model comes first."""
    names = sorted(os.listdir(folder))
    names.sort(key=lambda name: os.path.isdir(f"{folder}/{name}/1"))
    return names[:_MOST_LINKS]
