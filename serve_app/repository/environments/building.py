"""This node's environments. Each is made once, by the first replica that needs it.

CACHE/environments/OWNER.lock        exclusive, while one of the owner's is made or deleted
CACHE/environments/OWNER-CONTENT/    with a shared lock from each process that uses it
    prefix/                          the environment, or a link to it
    libraries/                       for LD_LIBRARY_PATH
    sitecustomize.py                 for PYTHONPATH; it comes last, and marks it as whole
"""

import contextlib
import fcntl
import inspect
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from serve_app.core.log import logger
from serve_app.repository.environments import needs, startup
from serve_app.repository.environments.entering import (
    LIBRARIES,
    PREFIX,
    STARTUP,
    packages_of,
    shadowed,
)
from serve_app.repository.environments.spec import EnvironmentSpec

_CXX = "libstdc++.so.6"


def provide(spec: EnvironmentSpec, home: Path, model: Callable[[], Path], replica: str) -> None:
    """Make it unless it is there, and keep it for as long as this process lives.

    `model` gives the model's folder. `replica` is the module that must still be importable.
    """
    owner = home.name.partition("-")[0]
    try:
        home.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.parent.mkdir(mode=0o700, exist_ok=True)
        with (home.parent / f"{owner}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ((home / STARTUP).exists() and packages_of(home).exists()):
                _make(spec, home, model(), replica, lock.fileno())
                for other in set(home.parent.glob(f"{owner}-*")) - {home}:
                    _delete_if_unused(other)
            fcntl.flock(os.open(home, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError as error:
        raise spec.fault(f"it cannot be set up on this node: {error}") from None


def _make(spec: EnvironmentSpec, home: Path, model: Path, replica: str, lock: int) -> None:
    logger.info("setting up the environment of %s", spec.origin)
    shutil.rmtree(home, ignore_errors=True)  # That of a process that was killed.
    home.mkdir()
    try:
        prefix = spec.make(model, home / PREFIX, lock)
        if prefix != home / PREFIX:
            (home / PREFIX).symlink_to(prefix)
        packages = packages_of(home)
        if unmet := needs.unmet(needs.packages_in([str(packages)])):
            raise spec.fault(f"it has {'; and '.join(unmet[:5])}")
        _link_cxx(prefix, home / LIBRARIES)
        draft = home / "draft.py"
        draft.write_text(f"{inspect.getsource(startup)}\nstart({str(packages)!r}, {sys.version!r})")
        if shadowed(packages) or (home / LIBRARIES).exists():
            _try_out(spec, draft, replica)
        draft.rename(home / STARTUP)
    except BaseException:
        shutil.rmtree(home, ignore_errors=True)
        raise


def _link_cxx(prefix: Path, libraries: Path) -> None:
    """A process has one C++ library, and conda's packages need theirs if it is the newer.

    They find their other libraries by themselves. All of lib/ would replace the server's libpython.
    """

    def version(path: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", path.rpartition(_CXX)[2])]

    if (theirs := (prefix / "lib" / _CXX).resolve()).exists():
        loaded = [version(x.path) for x in psutil.Process().memory_maps() if _CXX in x.path]
        if version(theirs.name) > max(loaded, default=[]):
            libraries.mkdir()
            for name in (_CXX, "libgcc_s.so.1"):
                (libraries / name).symlink_to(prefix / "lib" / name)


def _try_out(spec: EnvironmentSpec, draft: Path, replica: str) -> None:
    """A worker that dies of its imports tells nobody why, and Ray starts another without end."""
    code = f"import sys; sys.path += {sys.path!r}; __file__ = {str(draft)!r}"
    libraries = [str(draft.parent / LIBRARIES), os.environ.get("LD_LIBRARY_PATH")]
    done = subprocess.run(
        [sys.executable, "-BPc", f"{code}; exec(open(__file__).read()); import {replica}"],
        env=os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        packages = re.escape(str(packages_of(draft.parent)))
        culprit = "".join(f" (in {x})" for x in re.findall(rf"{packages}/(\w+)", done.stderr)[-1:])
        errors = re.findall(r"(?m)^[\w.]+(?:Error|Exception)\b.*", done.stderr)
        said = (errors or done.stderr.splitlines() or [f"exit status {done.returncode}"])[-1]
        raise spec.fault(f"Ray and Manta cannot start with its packages{culprit}: {said[:400]}")


def _delete_if_unused(home: Path) -> None:
    descriptor = os.open(home, os.O_RDONLY)
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (home / STARTUP).unlink(missing_ok=True)
            shutil.rmtree(home, ignore_errors=True)
    finally:
        os.close(descriptor)
