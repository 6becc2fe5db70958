"""Importing a `model.py` the way that its author expects."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from serve_app.backends.base import Context


def import_model(context: Context) -> ModuleType:
    """Its siblings can be imported both plainly and relatively."""
    sys.dont_write_bytecode = True  # Manta writes nothing into a repository.
    # Installed packages come first, as in Triton. The working directory comes last, so that a
    # utils.py which happens to lie there does not stand in for the model's.
    ours = [str(context.directory), str(context.version_directory)]
    apart = context.script is not None and context.file.parent != context.version_directory
    if apart:
        ours = list(dict.fromkeys([str(context.file.parent), *ours]))
    here = [path for path in sys.path if os.path.abspath(path) == os.getcwd()]
    sys.path[:] = [path for path in sys.path if path not in here] + ours + here
    if apart:  # As in Triton, a backend's script is a plain module.
        return _execute(context.file.stem, context.file)

    # The package is the version's folder, under its own name, as in Triton. So a process that the
    # model spawns can import it again, and unpickle its functions.
    package = str(context.version)
    for stale in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
        sys.modules.pop(stale, None)
    package_spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
    package_spec.submodule_search_locations = [str(context.file.parent)]
    sys.modules[package] = importlib.util.module_from_spec(package_spec)
    return _execute(f"{package}.{context.file.name.partition('.')[0]}", context.file)


def _execute(name: str, file: Path) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
