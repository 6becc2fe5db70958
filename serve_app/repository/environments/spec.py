"""The recipe of an environment. It is read from the model's folder, and built on each node."""

import abc
import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from serve_app.core.errors import LoadError
from serve_app.repository.environments.needs import server_packages

SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


@dataclass(frozen=True)
class EnvironmentSpec(abc.ABC):
    origin: str
    """The file or parameter that asks for the environment, for messages."""
    name: str
    """The name of the environment's folder, from `name_for`."""

    @abc.abstractmethod
    def make(self, model: Path, target: Path, lock: int) -> Path:
        """Build the environment in `target`, unless it exists elsewhere. Returns its folder.

        A process that writes to `target` inherits `lock`, since it may outlive this one.
        """

    def error(self, cause: str) -> LoadError:
        return LoadError(f"{self.origin}: {cause}")


def name_for(owner: str, content: object) -> str:
    """Name an environment as OWNER-CONTENT. A new one supersedes the others of its owner.

    The name covers the server's packages, since an environment builds on them.
    """
    server = sorted((name, each.version) for name, each in server_packages().items())
    return f"{_digest(owner)}-{_digest((content, sys.version, sys.prefix, server))}"


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
