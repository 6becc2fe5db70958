"""Importing a `model.py` the way that its author expects.

In a process that has other models, and a program of its own, a model's files become a private
package, and its `import utils` is turned to that. So no plain name in `sys.modules` changes. Those
of its folders that it puts on `sys.path` are moved from there to the package.
"""

import builtins
import contextlib
import importlib
import itertools
import os
import site
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from serve_app.backends.base import Context

CONTEXT = "__manta_context__"
"""The key under which a model's modules have its `Context` among their builtins."""
_numbers = itertools.count()


def import_model(context: Context) -> ModuleType:
    """Import a model that has its own process. It can import nearby files plainly or relatively."""
    sys.dont_write_bytecode = True  # Manta writes nothing into a repository.
    # Installed packages come first, as in Triton. The working directory comes last, so that a
    # utils.py which happens to lie there does not stand in for the model's.
    ours = [str(context.directory), str(context.version_directory)]
    is_shared_script = bool(context.script) and context.file.parent != context.version_directory
    if is_shared_script:
        ours = list(dict.fromkeys([str(context.file.parent), *ours]))
    here = [path for path in sys.path if os.path.abspath(path) == os.getcwd()]
    sys.path[:] = [path for path in sys.path if path not in here] + ours + here
    if is_shared_script:  # As in Triton, a custom backend's script is a plain module.
        return _execute_module(SourceFileLoader(context.file.stem, str(context.file)))

    # The package is the version's folder, under its own name, as in Triton. So a process that the
    # model spawns can import it again, and unpickle its functions.
    package = str(context.version)
    _remove_package(package)
    _create_package(package, [str(context.file.parent)])
    name = f"{package}.{context.file.name.partition('.')[0]}"
    return _execute_module(SourceFileLoader(name, str(context.file)))


def _create_package(name: str, folders: list[str]) -> None:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    sys.modules[name] = module_from_spec(spec)


def _remove_package(name: str) -> None:
    for module in list(sys.modules):
        if module.partition(".")[0] == name:
            sys.modules.pop(module, None)


def _execute_module(loader: SourceFileLoader) -> ModuleType:
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


class PrivatePackage:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._name = f"_manta_model_{next(_numbers)}"
        self._folders = [str(context.file.parent), str(context.directory)]
        if context.script:
            self._folders.append(str(context.version_directory))
        self._own: dict[str, bool] = {}
        self.builtins = vars(builtins) | {"__import__": self._import, CONTEXT: context}
        # Another version may be loading, and have its folders on the path just now.
        packages = (each for each in sys.meta_path if isinstance(each, PrivatePackage))
        other = next((p for p in packages if p._context.directory == context.directory), None)
        self._program_path: Counter[str]
        self._program_path = other._program_path if other else Counter(self._on_path())
        self._clean_path: list[str] = []
        self._adopted_path: list[str] = []

    def import_model(self) -> ModuleType:
        _create_package(self._name, self._folders)
        sys.meta_path.insert(0, self)
        name = f"{self._name}.{self._context.file.name.partition('.')[0]}"
        return _execute_module(_Loader(name, str(self._context.file), self.builtins))

    def restore_path(self) -> None:
        """Take the model's folders off `sys.path`. Call this whenever its code has run."""
        if sys.path != self._clean_path:
            self._adopt_folders()
            for entry in (Counter(self._on_path()) - self._program_path).elements():
                with contextlib.suppress(ValueError):  # Another version's thread was first.
                    sys.path.remove(entry)
            self._clean_path = list(sys.path)

    def _on_path(self) -> list[str]:
        """The entries of `sys.path` that lie in the model's folders."""
        folders = (self._context.directory, self._context.file.parent)
        inside = tuple(f"{os.path.realpath(folder)}/" for folder in folders)
        return [entry for entry in sys.path if f"{os.path.realpath(entry)}/".startswith(inside)]

    def _adopt_folders(self) -> None:
        if sys.path != self._adopted_path:
            self._adopted_path = list(sys.path)
            if added := [each for each in map(str, self._on_path()) if each not in self._folders]:
                self._folders += added
                self._own = {name: True for name, own in self._own.items() if own}

    def unload(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        _remove_package(self._name)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != self._name:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path, self.builtins)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._is_own(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._name}.{name}", globals, locals, fromlist)
        return module if fromlist else importlib.import_module(f"{self._name}.{top}")

    def _is_own(self, name: str) -> bool:
        """Whether a module is the model's own. Installed packages come first, as in Triton."""
        self._adopt_folders()
        if (own := self._own.get(name)) is None:
            installed = [*site.getsitepackages(), site.getusersitepackages()]
            own = self._own[name] = bool(
                name not in sys.stdlib_module_names
                and PathFinder.find_spec(name, self._folders)
                and not PathFinder.find_spec(name, installed)
            )
        return own


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        """Run a module without cached bytecode: Manta writes nothing into a repository."""
        vars(module)["__builtins__"] = self._builtins
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))
