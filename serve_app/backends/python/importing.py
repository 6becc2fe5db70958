"""Importing a `model.py` the way that its author expects."""

import importlib.machinery
import importlib.util
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType

from serve_app.backends.base import Context
from serve_app.backends.python.errors import TritonModelException

_packages = (f"_manta_model_{number}" for number in itertools.count())
_version_directory: Path | None = None


def get_model_dir() -> str:
    """The folder of the model version that this process runs."""
    if _version_directory is None:
        raise TritonModelException("get_model_dir works only in a model that a server has loaded")
    return str(_version_directory)


def import_model(context: Context) -> ModuleType:
    """Its siblings can be imported both plainly and relatively."""
    global _version_directory
    _version_directory = context.version_directory
    sys.dont_write_bytecode = True  # Manta writes nothing into a repository.
    # Installed packages come first, as in Triton. The working directory comes last, so that a
    # utils.py which happens to lie there does not stand in for the model's.
    ours = [str(context.directory), str(context.version_directory)]
    here = [path for path in sys.path if os.path.abspath(path) == os.getcwd()]
    sys.path[:] = [path for path in sys.path if path not in here] + ours + here

    package_spec = importlib.machinery.ModuleSpec(next(_packages), None, is_package=True)
    package_spec.submodule_search_locations = [str(context.file.parent)]
    sys.modules[package_spec.name] = importlib.util.module_from_spec(package_spec)
    name = f"{package_spec.name}.{context.file.name.partition('.')[0]}"
    loader = importlib.machinery.SourceFileLoader(name, str(context.file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
