"""Importing a `model.py` into a process that has other models, and a program of its own.

Its files become a package under a name of their own, and its `import utils` is turned to that. So
neither `sys.path` nor any plain name in `sys.modules` changes.
"""

import builtins
import importlib
import itertools
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from serve_app.backends.base import Context

CONTEXT = "__manta_context__"
"""Among the builtins of a model's modules."""
_numbers = itertools.count()


class PrivatePackage:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._name = f"_manta_model_{next(_numbers)}"
        self._folders = [str(context.file.parent), str(context.directory)]
        if context.script:
            self._folders.append(str(context.version_directory))
        self._own: dict[str, bool] = {}
        self.builtins = vars(builtins) | {"__import__": self._import, CONTEXT: context}

    def import_model(self) -> ModuleType:
        package = ModuleSpec(self._name, None, is_package=True)
        package.submodule_search_locations = self._folders
        sys.modules[self._name] = module_from_spec(package)
        sys.meta_path.insert(0, self)
        name = f"{self._name}.{self._context.file.name.partition('.')[0]}"
        loader = _Loader(name, str(self._context.file), self.builtins)
        spec = spec_from_loader(name, loader)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def forget(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == self._name]:
            del sys.modules[name]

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
        """Installed packages come first, as in Triton."""
        if not self._own.get(name):
            inside = (f"{self._context.directory}/", f"{self._context.file.parent}/")
            added = [p for p in sys.path if str(p).startswith(inside) and p not in self._folders]
            if added or name not in self._own:
                self._folders += added
                installed = [*site.getsitepackages(), site.getusersitepackages()]
                self._own[name] = bool(
                    name not in sys.stdlib_module_names
                    and PathFinder.find_spec(name, self._folders)
                    and not PathFinder.find_spec(name, installed)
                )
        return self._own[name]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        """It neither reads nor writes bytecode: Manta writes nothing into a repository."""
        vars(module)["__builtins__"] = self._builtins
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))
