"""Installing requirements into a venv that sees the server's packages, so holds only the rest."""

import importlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from serve_app.core.log import logger
from serve_app.repository.environments import needs
from serve_app.repository.environments.pip_output import cause_in, without_credentials
from serve_app.repository.environments.spec import SITE_PACKAGES, EnvironmentSpec

MODEL_URL = "\0"
"""A placeholder for the URL of the model's folder, which differs from node to node."""


@dataclass(frozen=True)
class Requirements(EnvironmentSpec):
    wanted: list[str] = field(repr=False)
    constraints: list[str] = field(repr=False)

    def make(self, model: Path, target: Path, lock: int) -> Path:
        venv.create(target, symlinks=True)
        servers = [*site.getsitepackages(), site.getusersitepackages()]
        visible = "".join(f"{path}\n" for path in sys.path if path in servers)
        (target / SITE_PACKAGES / "manta-server.pth").write_text(visible)
        # These constraints make pip skip the versions of a dependency that would break the replica.
        bounds = [f"{need.name}{need.versions}" for need in needs.direct_needs()]
        files = {target / "wanted.txt": self.wanted, target / "c.txt": self.constraints + bounds}
        command = [str(target / "bin/python"), _pip(), "install", "--no-input", "--no-user"]
        command += ["--disable-pip-version-check", "--no-color", "-r", "wanted.txt", "-c", "c.txt"]
        try:
            for file, lines in files.items():
                text = "\n".join(lines).replace(MODEL_URL, model.absolute().as_uri())
                file.write_text(text, "utf-8-sig")
            done = subprocess.run(
                command,
                cwd=target,
                env={k: v for k, v in os.environ.items() if k not in ("PIP_TARGET", "PIP_PREFIX")},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[lock],
            )
        finally:
            for file in files:
                file.unlink(missing_ok=True)  # They may hold credentials.
        logger.debug("pip said:\n%s", without_credentials(done.stdout))
        if done.returncode:
            raise self.error(f"pip could not install it: {cause_in(done.stdout)}")
        return target


def _pip() -> str:
    """The path from which to run pip: the server's, or virtualenv's copy if it has none."""
    # Not importlib.util.find_spec: setuptools hooks that, and could then no longer be imported.
    if spec := PathFinder.find_spec("pip"):
        return os.path.dirname(str(spec.origin))
    # A venv that uv made has no pip. Ray Serve depends on virtualenv, which carries one.
    wheels = importlib.import_module("virtualenv.seed.wheels.embed")
    return f"{wheels.get_embed_wheel('pip', sysconfig.get_python_version()).path}/pip"
