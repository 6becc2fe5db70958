"""Making sure that what this process imports from now on comes from an environment."""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import psutil

from serve_app.core.log import logger
from serve_app.repository.environments import startup
from serve_app.repository.environments.spec import SITE_PACKAGES, EnvironmentSpec

PREFIX = "prefix"
LIBRARIES = "libraries"
STARTUP = "sitecustomize.py"
_CLOCK_SLACK_S = 2

_entered: set[str] = set()


def packages_of(env_dir: Path) -> Path:
    return (env_dir / PREFIX / SITE_PACKAGES).resolve()


def enter(spec: EnvironmentSpec, env_dir: Path) -> bool:
    """Switch this process to an environment. False if it began too early, and must restart."""
    packages = packages_of(env_dir)
    if getattr(sys.modules.get("sitecustomize"), "__file__", None) != str(env_dir / STARTUP):
        if shadowed(packages) or (env_dir / LIBRARIES).exists():
            built_at = (env_dir / STARTUP).stat().st_ctime
            if psutil.Process().create_time() > built_at + _CLOCK_SLACK_S:
                raise spec.error("another sitecustomize keeps a replica from starting in it")
            return False
        startup.put_first(str(packages))
    elif stale := shadowed(packages):
        raise spec.error(f"a replica imports the server's {stale[0]} before it can use this one")
    importlib.invalidate_caches()
    programs = [str((env_dir / PREFIX / "bin").resolve()), os.environ.get("PATH", os.defpath)]
    os.environ["PATH"] = os.pathsep.join(programs)
    _entered.add(spec.name)
    return True


def require_entered(spec: EnvironmentSpec | None, is_optional: bool = False) -> None:
    """Raise LoadError if a model's environment is not active, lest it use the server's packages."""
    if spec and spec.name not in _entered:
        error = spec.error("a model with an environment needs a process of its own")
        if not is_optional:
            raise error
        logger.warning("%s; it runs on the server's packages, which differ", error)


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
