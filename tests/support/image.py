"""Follows the Dockerfile in a folder, since the tests have no container engine.

It copies files and installs Manta as the Dockerfile says. It leaves out the steps before the first
WORKDIR, which set up the system, and Manta's dependencies, for which this Python's stand in.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch

from tests.support.repository import ROOT

_PIP = 'pip() { "$PYTHON" -m pip "$@" --no-deps --no-index --no-build-isolation -U -t "$SITE"; }'


class Image:
    def __init__(self, folder):
        self.root, self.site = folder / "root", folder / "site"
        self.user = self.command = self._workdir = None
        for instruction, rest in _instructions():
            if instruction == "WORKDIR":
                self._workdir = self.path(rest)
                self._workdir.mkdir(parents=True, exist_ok=True)
            elif instruction == "COPY":
                self._copy(*(word for word in rest.split() if not word.startswith("--")))
            elif instruction == "RUN" and self._workdir:
                self.run("bash", "-c", f"{_PIP}; {rest}")
            elif instruction == "USER":
                self.user = rest
            elif instruction == "CMD":
                self.command = json.loads(rest)

    def path(self, name):
        """Where a path of the image is on this machine."""
        return self.root / name[1:] if name.startswith("/") else self._workdir / name

    def run(self, *command):
        """Run it in the image's working directory, with what the image has installed."""
        variables = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "SITE": self.site}
        variables |= {"PYTHONPATH": self.site, "HOME": self.root}
        variables |= {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        done = subprocess.run(
            command, cwd=self._workdir, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _copy(self, *words):
        *sources, target = words
        for source in (ROOT / name for name in sources):
            found = [source] if source.is_file() else source.rglob("*")
            files = [file for file in found if file.is_file() and _is_in_context(file)]
            assert files, f"{source} is not in the build's context"
            for file in files:
                within = file.name if file == source else file.relative_to(source)
                copy = self.path(target) / within
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)


def _instructions():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(r"^([A-Z]+) +(.*)", text, re.M)


def _is_in_context(file):
    """The last rule of .dockerignore that matches the file, or a folder above it, decides."""
    relative = file.relative_to(ROOT)
    paths = [str(path) for path in (relative, *relative.parents)]
    for rule in reversed((ROOT / ".dockerignore").read_text().split()):
        if any(fnmatch(path, rule.removeprefix("!")) for path in paths):
            return rule.startswith("!")
    return True
