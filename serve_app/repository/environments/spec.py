"""How to make an environment. It is read with the model's folder, and followed on each node."""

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
    """For messages."""
    name: str
    """From `name_for`."""

    @abc.abstractmethod
    def make(self, model: Path, target: Path, lock: int) -> Path:
        """Gives the folder that holds SITE_PACKAGES, which is `target` unless there is one already.

        A process that writes to `target` inherits `lock`, since it may outlive this one.
        """

    def fault(self, cause: str) -> LoadError:
        return LoadError(f"{self.origin}: {cause}")


def name_for(owner: str, content: object) -> str:
    """An environment supersedes the others of its owner. It is good for one set of the server's
    packages, because it builds on them and is checked against them."""
    server = sorted((name, each.version) for name, each in server_packages().items())
    return f"{_digest(owner)}-{_digest((content, sys.version, sys.prefix, server))}"


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
