"""Making sure that what this process imports from now on comes from an environment."""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import psutil

from serve_app.repository.environments import startup
from serve_app.repository.environments.spec import SITE_PACKAGES, EnvironmentSpec

PREFIX, LIBRARIES, STARTUP = "prefix", "libraries", "sitecustomize.py"
_CLOCK_SLACK_S = 2

_entered: set[str] = set()


def packages_of(home: Path) -> Path:
    return (home / PREFIX / SITE_PACKAGES).resolve()


def enter(spec: EnvironmentSpec, home: Path) -> bool:
    """False if only a new process can, because this one began before the environment was there."""
    packages = packages_of(home)
    if getattr(sys.modules.get("sitecustomize"), "__file__", None) != str(home / STARTUP):
        if shadowed(packages) or (home / LIBRARIES).exists():
            if psutil.Process().create_time() > (home / STARTUP).stat().st_ctime + _CLOCK_SLACK_S:
                raise spec.fault("another sitecustomize keeps a replica from starting in it")
            return False
        startup.put_first(str(packages))
    elif stale := shadowed(packages):
        raise spec.fault(f"a replica imports the server's {stale[0]} before it can use this one")
    importlib.invalidate_caches()
    programs = [str((home / PREFIX / "bin").resolve()), os.environ.get("PATH", os.defpath)]
    os.environ["PATH"] = os.pathsep.join(programs)
    _entered.add(spec.name)
    return True


def require_entered(spec: EnvironmentSpec | None) -> None:
    """Or the model would get the server's packages, unawares."""
    if spec and spec.name not in _entered:
        raise spec.fault("a model with an environment needs a process of its own")


def shadowed(packages: Path) -> list[str]:
    """The modules that are imported already, from elsewhere, although the environment has them."""
    tops = {name.partition(".")[0] for name in os.listdir(packages)}
    tops -= {*sys.stdlib_module_names, "sitecustomize", "__main__"}
    found = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in tops:
            *parents, last = name.split(".")
            file = getattr(module, "__dict__", {}).get("__file__")
            spec = PathFinder.find_spec(last, [str(packages.joinpath(*parents))])
            if file and spec and spec.origin and not Path(file).is_relative_to(packages):
                found.append(name)
    return found
