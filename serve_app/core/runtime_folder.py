"""The folder for this user's sockets and locks on this node."""

import os
import stat
import tempfile
from pathlib import Path

from serve_app.core.errors import LoadError


def runtime_folder() -> Path:
    """Make the folder, and keep it private: its sockets let anyone run a model unchecked."""
    folder = Path(tempfile.gettempdir()) / f"manta-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise LoadError(f"{folder} must be a folder that only this user can open; remove it")
    return folder
