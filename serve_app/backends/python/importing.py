"""Importing a `model.py` the way that its author expects."""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType

from serve_app.backends.base import Context


def import_model(context: Context) -> ModuleType:
    """Import a model that has its own process. It can import nearby files plainly or relatively."""
    sys.dont_write_bytecode = True  # Manta writes nothing into a repository.
    # Installed packages come first, as in Triton. The working directory comes last, so that a
    # utils.py which happens to lie there does not stand in for the model's.
    ours = [str(context.directory), str(context.version_directory)]
    is_shared_script = (
        context.script is not None and context.file.parent != context.version_directory
    )
    if is_shared_script:
        ours = list(dict.fromkeys([str(context.file.parent), *ours]))
    here = [path for path in sys.path if os.path.abspath(path) == os.getcwd()]
    sys.path[:] = [path for path in sys.path if path not in here] + ours + here
    if is_shared_script:  # As in Triton, a custom backend's script is a plain module.
        return execute_module(SourceFileLoader(context.file.stem, str(context.file)))

    # The package is the version's folder, under its own name, as in Triton. So a process that the
    # model spawns can import it again, and unpickle its functions.
    package = str(context.version)
    remove_package(package)
    create_package(package, [str(context.file.parent)])
    name = f"{package}.{context.file.name.partition('.')[0]}"
    return execute_module(SourceFileLoader(name, str(context.file)))


def create_package(name: str, folders: list[str]) -> None:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    sys.modules[name] = module_from_spec(spec)


def remove_package(name: str) -> None:
    for module in list(sys.modules):
        if module.partition(".")[0] == name:
            sys.modules.pop(module, None)


def execute_module(loader: SourceFileLoader) -> ModuleType:
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
