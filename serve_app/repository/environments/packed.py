"""Triton's EXECUTION_ENV_PATH: a conda-pack archive, or a folder. Its Python is never run."""

import os
import posixpath
import shutil
import sysconfig
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from serve_app.config.model_config import ConfigError
from serve_app.core.errors import LoadError
from serve_app.repository.environments.spec import SITE_PACKAGES, EnvironmentSpec, name_for
from serve_app.storage.folder import Folder, LocalFolder, stays_inside

PARAMETER = "EXECUTION_ENV_PATH"
_MODEL = "$$TRITON_MODEL_DIRECTORY"
_INSTEAD = (
    "list the model's packages in a requirements.txt in its folder instead, and put "
    "`requirements: requirements.txt` in its serve.yaml"
)


@dataclass(frozen=True)
class Packed(EnvironmentSpec):
    path: str
    """The archive or folder: an absolute path, or one relative to the model's folder."""

    def make(self, model: Path, target: Path, lock: int) -> Path:
        source = (model / self.path).absolute()
        if not source.is_dir():
            self._unpack(source, target)
        elif os.path.isabs(self.path):
            target = source
        else:  # The environment outlives the node's copy of the model.
            shutil.copytree(source, target)
        if not (target / SITE_PACKAGES).is_dir():
            found = (path.parent for path in target.glob("lib/python*/site-packages"))
            # conda adds a python3.1 that is a link to python3.1x.
            theirs = max((path.name.removeprefix("python") for path in found), key=len, default="")
            if not theirs:
                raise self.error("it is not an environment: it has no lib/python*/site-packages")
            ours = sysconfig.get_python_version()
            raise self.error(f"it has Python {theirs}, but Ray runs every replica on {ours}")
        return target

    def error(self, cause: str) -> LoadError:
        return super().error(f"{cause}; {_INSTEAD}")

    def _unpack(self, archive: Path, target: Path) -> None:
        if not hasattr(tarfile, "data_filter"):
            raise self.error("Python before 3.11.4 cannot unpack it safely")
        try:
            with tarfile.open(archive) as tar:
                tar.extractall(target, filter=_contained)
        except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise self.error(f"it cannot be unpacked as a tar archive: {cause}") from None


def _contained(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
    try:
        return tarfile.data_filter(member, target)
    except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError):
        if "site-packages" in member.name:
            raise
        return None  # Such as the bin/python of a venv.


def read_packed(folder: Folder, value: str) -> Packed:
    def invalid(cause: str) -> ConfigError:
        return ConfigError(f"{PARAMETER} {value!r} {cause}; or {_INSTEAD}", f'"{PARAMETER}"')

    if value.startswith(_MODEL):
        path = posixpath.normpath(value.removeprefix(_MODEL).lstrip("/"))
        place = folder.path(path)
        if not stays_inside(path):
            if not isinstance(folder, LocalFolder):
                raise invalid("must stay inside the model's folder")
            path = os.path.realpath(place)
    elif "://" in value:
        raise invalid(f"must be a local path, or start with {_MODEL}")
    else:
        path = place = os.path.abspath(value)
    content: object = None  # What changes whenever the environment does.
    if not os.path.isabs(path):
        content = sorted(x for x in folder.stamps().items() if f"{x[0]}/".startswith(f"{path}/"))
    else:
        place = os.path.realpath(place)
        if os.path.isdir(place):
            content = [place, *sorted(Path(place).glob(f"{SITE_PACKAGES}/*-info"))]
        elif os.path.isfile(place):
            content = os.stat(place).st_ctime_ns
    if not content:
        raise invalid(f"must name an archive or a folder, but {place} does not exist")
    return Packed(f"{PARAMETER} {place}", name_for(place, content), path)
