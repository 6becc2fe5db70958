"""A model's folder whose files a client sent with its request to load."""

import hashlib
from dataclasses import dataclass, field

from serve_app.storage.folder import ListedFolder, Stamp

UPLOADS = "(upload)"
"""Takes the place of a repository's location in the paths of uploaded models."""


@dataclass(frozen=True)
class Upload(ListedFolder):
    files: dict[str, bytes] = field(repr=False)

    @classmethod
    def of(cls, name: str, files: dict[str, bytes]) -> "Upload":
        listing = {k: Stamp(len(v), hashlib.sha256(v).hexdigest()) for k, v in files.items()}
        return cls(f"{UPLOADS}/{name}", listing, files)

    def read(self, relative: str) -> bytes:
        if relative not in self.files:
            raise FileNotFoundError(f"the load brought no file {relative!r}")
        return self.files[relative]
