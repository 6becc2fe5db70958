"""Users' own backends: finding the `model.py` that runs a model which names one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.backends import BACKENDS
from serve_app.config.model_config import PYTHON_RUNTIME, ConfigError, ModelConfig
from serve_app.storage.folder import Folder, LocalFolder, Stamp

_ENVIRONMENT = f"pb_exec_env_{PYTHON_RUNTIME}.tar.gz"


@dataclass(frozen=True)
class CustomBackend:
    home: Path | None
    """The backend's folder in the backend directory, if that folder has a `model.py`."""
    scripts: dict[int, str] = field(default_factory=dict)
    """The path, in the model's folder, of the `model.py` of each version that brings its own."""

    def require(self, versions: Iterable[int]) -> None:
        lacking = set(versions) - self.scripts.keys()
        if lacking and self.home is None:
            cause = f"has no {PYTHON_RUNTIME}, nor has the backend directory one for it"
            raise ConfigError(f"version {min(lacking)} {cause}", "backend")

    def script(self, version: int) -> Path:
        """The path of a version's `model.py`: absolute, or relative to the model's folder."""
        return Path(self.scripts.get(version) or f"{self.home}/{PYTHON_RUNTIME}")

    def stamps(self) -> dict[str, Stamp]:
        return LocalFolder(str(self.home)).stamps() if self.home else {}

    def environment(self) -> str:
        """The backend's packed environment, for models that name none. Empty if it has none."""
        exists = self.home is not None and os.path.isfile(self.home / _ENVIRONMENT)
        return f"{self.home}/{_ENVIRONMENT}" if exists else ""


def find(
    config: ModelConfig, folder: Folder, versions: Iterable[int], directory: Path | None
) -> CustomBackend | None:
    """The custom backend that a config names, or None if a built-in backend runs the model."""
    name = config.backend
    if name in ("", "python"):
        return None
    if name in BACKENDS and config.runtime != PYTHON_RUNTIME and not BACKENDS[name].gives_way:
        return None
    if name in (".", "..") or not name.isprintable() or {"/", "\\"} & set(name):
        raise ConfigError(f"backend {name!r} must be a name, and not a path", "backend")
    if config.runtime not in ("", PYTHON_RUNTIME):
        if name in BACKENDS:
            return None
        cause = f"Manta has no backend {name!r}, and cannot load runtime {config.runtime!r}"
        raise ConfigError(f"{cause}: a backend of your own is a {PYTHON_RUNTIME}", "runtime")
    scripts = {version: path for version in versions if (path := _script_in_model(folder, version))}
    home = None
    if directory and os.path.isfile(directory / name / PYTHON_RUNTIME):
        home = directory / name
    if scripts or home:
        return CustomBackend(home, scripts)
    if name in BACKENDS:
        return None
    hint = f"set --backend-directory to a folder with {name}/{PYTHON_RUNTIME}"
    if directory:
        hint = f"{directory / name / PYTHON_RUNTIME} does not exist"
    cause = f"Manta has no backend {name!r}; it has {', '.join(BACKENDS)}."
    raise ConfigError(f"{cause} For one of your own, {hint}", "backend")


def _script_in_model(folder: Folder, version: int) -> str:
    """The path of a backend's `model.py` in a model's folder, or "".

    A `model.py` without the class is the model's data, such as a network for its backend.
    """
    for within in (str(version), ""):
        path = f"{within}/{PYTHON_RUNTIME}".lstrip("/")
        if PYTHON_RUNTIME in folder.children(within) and b"TritonPythonModel" in folder.read(path):
            return path
    return ""
