"""The Python modules that a model brings, such as a `features.py` that its pickle names.

Other models in the process may bring modules of the same names, and so may the model's next
version. A pickle finds a module by its plain name in `sys.modules`, also while the model runs, so
these cannot be renamed as a Python model's are. They have their names only while the model's code
runs, and models whose names clash take turns.
"""

import contextlib
import importlib
import os
import site
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_SERVERS_OWN = {"serve_app", "deployments", "triton_python_backend_utils", "__main__", "__init__"}
_turns: dict[str, threading.RLock] = {}
_folders: dict[str, str] = {}
"""For each name that a running model has, its folder."""
_changing_path = threading.Lock()


class _Finder:
    """Finds a model's module before a namesake in the working directory."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        folder = _folders.get(name)
        return PathFinder.find_spec(name, [folder]) if folder else None


sys.meta_path = [_Finder(), *sys.meta_path]


class OwnModules:
    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        """`names` are of the modules in `folder`, or in one within it that gets on the path."""
        self._folder = str(folder)
        self._inside = tuple({os.path.join(each, "") for each in (folder, folder.resolve())})
        ours = set(names) - sys.stdlib_module_names - _SERVERS_OWN
        self._names = sorted(name for name in ours if not self._is_the_programs(name))
        self._packages = tuple(f"{name}." for name in self._names)
        self._modules: dict[str, ModuleType] = {}
        self._path: list[str] = []
        if self._names:
            sys.dont_write_bytecode = True  # Manta writes nothing into a repository.
            importlib.invalidate_caches()

    def _is_the_programs(self, name: str) -> bool:
        """Whether the program that runs the server imports this very module for itself."""
        with _turns.setdefault(name, threading.RLock()):
            file = getattr(sys.modules.get(name), "__file__", None) or ""
        return file.startswith(self._inside)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if not self._names:
            yield
            return
        with contextlib.ExitStack() as stack:
            for name in self._names:  # Always in this order, so that no two wait for each other.
                stack.enter_context(_turns[name])
            if joblib := sys.modules.get("joblib"):  # Its worker processes would keep the modules.
                stack.enter_context(joblib.parallel_config(backend="threading"))
            others = self._take_modules() if sys.modules.keys() & self._names else {}
            sys.modules.update(self._modules)
            _folders.update(dict.fromkeys(self._names, self._folder))
            with _changing_path:
                path_before = sys.path[:]
                sys.path = self._path + path_before  # A new list: an import may be reading it.
            try:
                yield
            finally:
                self._modules = self._take_modules()
                sys.modules.update(others)
                for name in self._names:
                    del _folders[name]
                self._take_path(path_before)

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.startswith(self._packages)]
        names += [name for name in self._names if name in sys.modules]
        return {name: sys.modules.pop(name) for name in names}

    def _take_path(self, before: list[str]) -> None:
        """Take the model's folders that its library, or its own code, has put on the path."""
        with _changing_path:
            added = (each for each in sys.path if each not in before)
            self._path = [x for x in added if os.path.join(x, "").startswith(self._inside)]
            sys.path = [each for each in sys.path if each not in self._path]


def modules_in(folder: Path) -> set[str]:
    """The names that can be imported from a folder."""
    names = {path.name.partition(".")[0] for path in folder.iterdir() if _is_importable(path)}
    return set(filter(str.isidentifier, names)) - {"__pycache__"}


def _is_importable(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.py")) or any(path.glob("*/*.py"))
    return path.suffix in (".py", ".so")


def not_installed(names: Iterable[str]) -> set[str]:
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return {name for name in names if not PathFinder.find_spec(name, installed)}
