"""This node's environments. Each is made once, by the first replica that needs it.

CACHE/environments/OWNER.lock        exclusive, while an environment of OWNER is made or deleted
CACHE/environments/OWNER-CONTENT/    with a shared lock from each process that uses it
    prefix/                          the environment, or a link to it
    libraries/                       for LD_LIBRARY_PATH
    sitecustomize.py                 for PYTHONPATH; written last, it marks the folder as complete
"""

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
from serve_app.repository.environments import entering, needs, startup
from serve_app.repository.environments.entering import LIBRARIES, PREFIX, STARTUP
from serve_app.repository.environments.spec import EnvironmentSpec
from serve_app.storage.node_cache import delete_if_unused, exclusive_lock

_CXX = "libstdc++.so.6"


def provide(spec: EnvironmentSpec, env_dir: Path, model: Callable[[], Path], replica: str) -> None:
    """Build an environment unless it exists, and keep it for as long as this process lives.

    `model` gives the model's folder. `replica` is the module that must still be importable.
    """
    owner = env_dir.name.partition("-")[0]
    try:
        env_dir.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        env_dir.parent.mkdir(mode=0o700, exist_ok=True)
        with exclusive_lock(env_dir.parent / f"{owner}.lock") as lock:
            if not ((env_dir / STARTUP).exists() and entering.packages_of(env_dir).exists()):
                _make(spec, env_dir, model(), replica, lock)
                for other in set(env_dir.parent.glob(f"{owner}-*")) - {env_dir}:
                    delete_if_unused(other, marker=STARTUP)
            fcntl.flock(os.open(env_dir, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError as error:
        raise spec.error(f"it cannot be set up on this node: {error}") from None


def _make(spec: EnvironmentSpec, env_dir: Path, model: Path, replica: str, lock: int) -> None:
    logger.info("setting up the environment of %s", spec.origin)
    shutil.rmtree(env_dir, ignore_errors=True)  # Left by a process that was killed.
    env_dir.mkdir()
    try:
        prefix = spec.make(model, env_dir / PREFIX, lock)
        if prefix != env_dir / PREFIX:
            (env_dir / PREFIX).symlink_to(prefix)
        packages = entering.packages_of(env_dir)
        if unmet := needs.unmet(needs.packages_in([str(packages)])):
            raise spec.error(f"it has {'; and '.join(unmet[:5])}")
        _link_cxx(prefix, env_dir / LIBRARIES)
        draft = env_dir / "draft.py"
        draft.write_text(f"{inspect.getsource(startup)}\nstart({str(packages)!r}, {sys.version!r})")
        if entering.shadowed(packages) or (env_dir / LIBRARIES).exists():
            _check_replica_starts(spec, draft, replica)
        draft.rename(env_dir / STARTUP)
    except BaseException:
        shutil.rmtree(env_dir, ignore_errors=True)
        raise


def _link_cxx(prefix: Path, libraries: Path) -> None:
    """Link the environment's libstdc++ into `libraries`, if it is newer than the server's.

    A process has one C++ library, and conda's packages need the newer. They find their other
    libraries by themselves, and linking all of lib/ would replace the server's libpython.
    """

    def version(path: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", path.rpartition(_CXX)[2])]

    if (theirs := (prefix / "lib" / _CXX).resolve()).exists():
        loaded = [version(x.path) for x in psutil.Process().memory_maps() if _CXX in x.path]
        if version(theirs.name) > max(loaded, default=[]):
            libraries.mkdir()
            for name in (_CXX, "libgcc_s.so.1"):
                (libraries / name).symlink_to(prefix / "lib" / name)


def _check_replica_starts(spec: EnvironmentSpec, draft: Path, replica: str) -> None:
    """Import the replica's module in the environment, in a child process, or raise LoadError.

    A Ray worker that dies of its imports tells nobody why, and Ray starts another without end.
    """
    code = f"import sys; sys.path += {sys.path!r}; __file__ = {str(draft)!r}"
    libraries = [str(draft.parent / LIBRARIES), os.environ.get("LD_LIBRARY_PATH")]
    done = subprocess.run(
        [sys.executable, "-BPc", f"{code}; exec(open(__file__).read()); import {replica}"],
        env=os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        packages = re.escape(str(entering.packages_of(draft.parent)))
        in_traceback = re.findall(rf"{packages}/(\w+)", done.stderr)
        culprit = f" (in {in_traceback[-1]})" if in_traceback else ""
        errors = re.findall(r"(?m)^[\w.]+(?:Error|Exception)\b.*", done.stderr)
        lines = errors or done.stderr.splitlines()
        cause = lines[-1][:400] if lines else f"exit status {done.returncode}"
        raise spec.error(f"Ray and Manta cannot start with its packages{culprit}: {cause}")
