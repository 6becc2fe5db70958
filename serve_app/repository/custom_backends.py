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
    """Its folder in the backend directory, if that has a `model.py`."""
    copies: dict[int, str] = field(default_factory=dict)
    """The versions that have one of their own, and its path in the model's folder."""

    def require(self, versions: Iterable[int]) -> None:
        if self.home is None and (lacking := set(versions) - self.copies.keys()):
            cause = f"has no {PYTHON_RUNTIME}, nor has the backend directory one for it"
            raise ConfigError(f"version {min(lacking)} {cause}", "backend")

    def script(self, version: int) -> Path:
        """Absolute, or within the model's folder."""
        return Path(self.copies.get(version) or f"{self.home}/{PYTHON_RUNTIME}")

    def place(self, model: Folder, version: int) -> tuple[Folder, str]:
        """A folder from which to read the script, and its path in there."""
        script = self.script(version)
        if script.is_absolute():
            return LocalFolder(str(script.parent)), script.name
        return model, str(script)

    def stamps(self) -> dict[str, Stamp]:
        return LocalFolder(str(self.home)).stamps() if self.home else {}

    def environment(self) -> str:
        """The archive for those of its models that name no environment, if it has one."""
        there = self.home is not None and os.path.isfile(self.home / _ENVIRONMENT)
        return f"{self.home}/{_ENVIRONMENT}" if there else ""


def find(
    config: ModelConfig, folder: Folder, versions: Iterable[int], directory: Path | None
) -> CustomBackend | None:
    """None if one of Manta's backends runs the model."""
    name = config.backend
    if name in ("", "python") or (name in BACKENDS and config.runtime != PYTHON_RUNTIME):
        return None
    if name in (".", "..") or not name.isprintable() or {"/", "\\"} & set(name):
        raise ConfigError(f"backend {name!r} must be a name, and not a path", "backend")
    if config.runtime not in ("", PYTHON_RUNTIME):
        raise ConfigError(
            f"Manta has no backend {name!r}, and cannot load runtime {config.runtime!r}: "
            f"a backend of your own is a {PYTHON_RUNTIME}",
            "runtime",
        )
    copies = {version: path for version in versions if (path := _copy(folder, version))}
    home = directory and directory / name
    if home is not None and not os.path.isfile(home / PYTHON_RUNTIME):
        home = None
    if copies or home:
        return CustomBackend(home, copies)
    if name in BACKENDS:
        return None
    hint = f"{directory / name / PYTHON_RUNTIME} does not exist" if directory else ""
    raise ConfigError(
        f"Manta has no backend {name!r}; it has {', '.join(BACKENDS)}. For one of your own, "
        + (hint or f"set --backend-directory to a folder with {name}/{PYTHON_RUNTIME}"),
        "backend",
    )


def _copy(folder: Folder, version: int) -> str:
    """A `model.py` without the class is the model's data, such as a network for its backend."""
    for within in (str(version), ""):
        path = f"{within}/{PYTHON_RUNTIME}".lstrip("/")
        if PYTHON_RUNTIME in folder.children(within) and b"TritonPythonModel" in folder.read(path):
            return path
    return ""
