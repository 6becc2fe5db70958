"""A local model folder as it was loaded, so that a later replica runs the same model.

Code and other small files are kept whole. Of large files, such as weights, only enough is kept to
tell whether they have changed.
"""

import hashlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.core.errors import LoadError, quote
from serve_app.storage.folder import ListedFolder, LocalFolder, Stamp, of_other_version

KEPT_BYTES = 8 * 2**20
_SAMPLES, _SAMPLE_BYTES = 16, 64 * 1024
_MOST_SAMPLED_FILES = 1000


@dataclass(frozen=True)
class FolderSnapshot(ListedFolder):
    """Its methods block. Localized, it has the kept files, and links to the others."""

    kept: dict[str, bytes] = field(repr=False)
    samples: dict[str, str]

    @classmethod
    def take(cls, folder: LocalFolder, version: int, room: int = KEPT_BYTES) -> "FolderSnapshot":
        """`room` is how many bytes of files it keeps whole."""
        listing = {k: v for k, v in folder.stamps().items() if not of_other_version(k, version)}
        files = [path for path in listing if not path.endswith("/")]
        files.sort(key=lambda path: (not path.endswith(".py"), listing[path].size))
        kept: dict[str, bytes] = {}
        samples: dict[str, str] = {}
        for path in files:
            try:
                if listing[path].size <= room:
                    kept[path] = folder.read(path)
                    room -= len(kept[path])
                elif len(samples) < _MOST_SAMPLED_FILES:
                    samples[path] = _sample(Path(folder.path(path)))
            except OSError:
                del listing[path]  # If the model needs it, its load will say so.
        return cls(folder.location, listing, kept, samples)

    def is_on_disk(self) -> bool:
        """Whether the folder still has these files. Raises LoadError if they are lost for good."""
        changed = [path for path in self.listing if not self._is_unchanged(path)]
        for path in changed:
            if path not in self.kept and not path.endswith("/"):
                raise LoadError(
                    f"its file {quote(path)} has changed since the model was loaded, and was too "
                    "large to keep; put it back, or load the model again"
                )
        return not changed

    def _is_unchanged(self, relative: str) -> bool:
        path, stamp = Path(self.path(relative)), self.listing[relative]
        try:
            now = Stamp.of(path.stat())
            if relative.endswith("/") or now == stamp:
                return True
            if now.size != stamp.size:
                return False
            if relative in self.kept:
                return path.read_bytes() == self.kept[relative]
            return _sample(path) == self.samples.get(relative)
        except OSError:
            return False

    def read(self, relative: str) -> bytes:
        if relative in self.kept:
            return self.kept[relative]
        return Path(self.path(relative)).read_bytes()

    def download(self, relative: str, target: Path) -> None:
        original = Path(self.path(relative)).absolute()
        if relative not in self.kept:
            target.symlink_to(original)
            return
        target.write_bytes(self.kept[relative])
        if original.is_file():
            shutil.copymode(original, target)  # A model may run a script of its own.


def _sample(path: Path) -> str:
    """A digest of evenly spread parts of a file, which tells new weights from a copy of the old."""
    digest, last = hashlib.sha256(), max(0, path.stat().st_size - _SAMPLE_BYTES)
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek(last * number // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
