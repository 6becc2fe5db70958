"""Puts an environment's packages before the server's, and after the standard library.

A copy of this file, with a call of `start` added, is the `sitecustomize` of each environment. So
it imports nothing that an environment could hold.
"""

import importlib.machinery
import importlib.util
import os
import site
import sys


class _Finder:
    """Finds the environment's packages ahead of Ray's own copies, such as its psutil."""

    def __init__(self, packages: str) -> None:
        self._packages = packages

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if path is not None or name in sys.stdlib_module_names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [self._packages])
        return spec if spec and spec.origin else None  # A namespace spans the whole path.


def put_first(packages: str) -> None:
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder(packages))
    servers = [*site.getsitepackages(), site.getusersitepackages()]
    before = [path for path in sys.path if path != packages]
    first = next((index for index, path in enumerate(before) if path in servers), len(before))
    sys.path[:] = [*before[:first], packages, *before[first:]]
    site.addsitedir(packages)  # For its .pth files, whose folders it puts last.
    added = [path for path in sys.path if path not in before]
    sys.path[:] = [*before[:first], *added, *before[first:]]


def _hide_unfit_pyarrow(packages: str) -> None:
    """Ray imports PyArrow if there is one, and the server's may refuse the environment's NumPy."""
    if os.path.isdir(f"{packages}/numpy") and not os.path.isdir(f"{packages}/pyarrow"):
        try:
            importlib.import_module("pyarrow")
        except ImportError:
            sys.modules["pyarrow"] = None  # type: ignore[assignment]


def start(packages: str, python: str) -> None:
    if sys.version != python:  # Another Python, which a model has started.
        return
    if os.path.isdir(f"{packages}/_distutils_hack"):  # The server's setuptools has run its own.
        sys.modules.pop("_distutils_hack", None)
    put_first(packages)
    _hide_unfit_pyarrow(packages)
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
