"""Telling a local file's content from any other, without hashing large files again and again.

CACHE/digests/PATH-DIGEST    a link whose target is a large file's identity and its digest
"""

import contextlib
import hashlib
import os
import time
from pathlib import Path

LARGE_BYTES = 32 * 2**20
"""From this size on, a node remembers a file's digest for as long as its identity stays."""
DIGEST_PREFIX = "sha256:"


def identity(info: os.stat_result) -> str:
    """What every write to a file changes: no program can put its ctime back."""
    return f"stat:{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}"


def is_settled(info: os.stat_result) -> bool:
    """Whether the file system's clock has ticked since the last write, so that another shows."""
    tick_s = 0.02 if info.st_ctime_ns % 10**9 else 2
    return time.time() - info.st_ctime > tick_s


def digest_of_bytes(data: bytes) -> str:
    return DIGEST_PREFIX + hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return DIGEST_PREFIX + hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path, cache: Path) -> str:
    """A file's digest. That of a large one is shared by the processes of this node."""
    info = path.stat()
    if info.st_size < LARGE_BYTES:
        return digest_of_file(path)
    note = cache / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
    with contextlib.suppress(OSError):
        noted, _, digest = os.readlink(note).partition(" ")
        if noted == identity(info):
            return digest
    settled = is_settled(info)
    digest = digest_of_file(path)
    if settled:
        with contextlib.suppress(OSError):  # The note only saves time.
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            note.unlink(missing_ok=True)
            note.symlink_to(f"{identity(info)} {digest}")  # Unlike a file, it appears whole.
    return digest


def digest_if_unchanged(path: Path, expected_identity: str, cache: Path) -> str:
    """The digest of a file that still has that identity, or else nothing."""
    if identity(path.stat()) != expected_identity:
        return ""
    digest = remembered_digest(path, cache)
    return digest if identity(path.stat()) == expected_identity else ""
