"""Undoing what Python models do to the imports of the process that loads them.

A replica has a process to itself, so its model's folders stay on `sys.path` and its modules keep
their plain names. In a test's process, the next model would then get this one's `utils`.
"""

import os
import sys

_INSTALLED = (os.path.join(sys.prefix, ""), os.path.join(sys.base_prefix, ""))


class ImportState:
    """Make one before a server loads its models, and restore it once that server has stopped."""

    def __init__(self):
        self._path = list(sys.path)
        self._modules = set(sys.modules)
        self._dont_write_bytecode = sys.dont_write_bytecode

    def restore(self):
        added = [entry for entry in sys.path if entry not in self._path]
        # A library that was imported meanwhile stays imported, and needs the folders that it
        # added. setuptools, for one, finds its own dependencies in such a folder.
        of_libraries = [entry for entry in added if entry.startswith(_INSTALLED)]
        of_models = tuple(os.path.join(entry, "") for entry in added if entry not in of_libraries)
        new_modules = sys.modules.keys() - self._modules
        for name in [name for name in new_modules if _is_under(sys.modules[name], of_models)]:
            del sys.modules[name]
        sys.path[:] = [entry for entry in self._path if entry in sys.path] + of_libraries
        sys.dont_write_bytecode = self._dont_write_bytecode


def _is_under(module, folders):
    spec = getattr(module, "__dict__", {}).get("__spec__")  # getattr could wake a lazy module.
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(os.path.join(place, "").startswith(folders) for place in places)
