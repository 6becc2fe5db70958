"""Importing runtimes while other models load and run on other threads."""

import importlib
import sys
import threading
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

importing = threading.RLock()
"""Held while a runtime is imported, or opens a model and so imports more of itself.

Two threads that import packages which import each other can both be given half of a module.
"""

_LOOKED_UP = frozenset(["cupy", "jax", "pandas", "polars", "pyarrow", "sparse", "torch"])
"""SciPy, scikit-learn and others take these from `sys.modules`, to see if an array is theirs."""


class _WaitingFinder:
    """Makes a thread that finds one of those half imported wait for it, as `import` would."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LOOKED_UP else None
        if spec is not None and spec.loader is not None:
            spec.loader = _WaitingLoader(spec.loader)
        return spec


class _WaitingLoader(Loader):
    def __init__(self, inner: Loader) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        importer = threading.get_ident()

        def when_imported(name: str) -> Any:
            if threading.get_ident() != importer and not name.startswith("__"):
                importlib.import_module(spec.name)
            if name not in vars(module):
                raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")
            return vars(module)[name]

        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = self._when_imported = when_imported
        return module

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        if vars(module).get("__getattr__") is self._when_imported:
            del vars(module)["__getattr__"]


sys.meta_path.insert(sys.meta_path.index(PathFinder), _WaitingFinder())
