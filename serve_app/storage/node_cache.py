"""This node's copies of models' files.

    CACHE/LOCATION/lock           exclusive, while a copy is made or deleted
    CACHE/LOCATION/partial/       becomes a copy in one rename
    CACHE/LOCATION/LISTING-ID/    a copy, with a shared lock from each process that uses it
        manifest
        files/NAME/

LOCATION and LISTING are digests. The kernel frees the locks of a process however it ends.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import resource
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

Listing = Mapping[str, tuple[int, str]]
Download = Callable[[str, Path], None]

PARALLEL_FILES = 8

_WORTH_THREADS_BYTES = 8 * 2**20
_SWEEP_PERIOD_S = 3600
_FICLONE = 0x40049409

_held: dict[object, dict[Path, int]] = {}
"""By holder, the descriptor that holds each copy."""


def fetch(
    cache: Path,
    location: str,
    listing: Listing,
    download: Download,
    holder: object = None,
    durable: bool = True,
) -> Path:
    """A local folder with the listed files, downloaded if need be. It is named as the model.

    It stays until `holder` is released. If it is `durable`, it survives a power cut.
    """
    name = location.rpartition("/")[2]
    for path in (name, *listing):
        if "\0" in path or {"", ".", ".."} & set(path.removesuffix("/").split("/")):
            raise OSError(f"{location}: {path!r} is not a path within a folder")
    location_dir = cache.absolute() / _digest(location)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    location_dir.mkdir(mode=0o700, exist_ok=True)

    # A copy that is there need not wait for the download of another.
    if not (copy := _find_copy(location_dir, name, listing, holder)):
        with exclusive_lock(location_dir / "lock"):
            if not (copy := _find_copy(location_dir, name, listing, holder)):
                copy = _make_copy(location_dir, name, listing, download, holder, durable)
                for other in _copies(location_dir):
                    delete_if_unused(other, marker="manifest")
    return copy / "files" / name


def release(holder: object) -> None:
    """Let the copies that were fetched for a holder be deleted."""
    for copy, descriptor in _held.pop(holder, {}).items():
        with contextlib.suppress(OSError):
            os.utime(copy)  # Its time without use starts now.
        os.close(descriptor)


def sweep(cache: Path, unused_s: float) -> None:
    """Delete the copies that no process has taken or released for so long, nor holds."""
    for location_dir in cache.glob("*/"):
        with contextlib.suppress(OSError):  # Another process may be sweeping too.
            copies = _copies(location_dir)
            for copy in copies:
                if time.time() - copy.stat().st_mtime >= unused_s:
                    delete_if_unused(copy, marker="manifest")
            is_old = time.time() - location_dir.stat().st_mtime > _SWEEP_PERIOD_S
            if is_old and os.listdir(location_dir) == ["lock"]:
                shutil.rmtree(location_dir)


def sweep_if_due(cache: Path, unused_s: float) -> None:
    """In the background, since a request may be waiting for the caller's load."""
    marker = cache / "swept"
    if not marker.exists() or time.time() - marker.stat().st_mtime > _SWEEP_PERIOD_S:
        with contextlib.suppress(OSError):
            marker.touch()
        threading.Thread(target=sweep, args=(cache, unused_s), name="sweep", daemon=True).start()


def copy_file(source: Path, target: Path) -> None:
    """A copy that no write to the source reaches. Where it can, it shares the source's blocks."""
    with source.open("rb") as original, target.open("wb") as clone, contextlib.suppress(OSError):
        fcntl.ioctl(clone, _FICLONE, original.fileno())
        return
    if source.stat().st_size > shutil.disk_usage(target.parent).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Before it fills the disk.
    shutil.copyfile(source, target)


def _find_copy(location_dir: Path, name: str, listing: Listing, holder: object) -> Path | None:
    """Find and hold an intact copy. A model or a temp-file cleaner may have damaged one."""
    prefix = _digest(sorted(listing.items()))
    for copy in _copies(location_dir):
        intact = copy.name.startswith(prefix) and _intact_files(copy, name) == dict(listing)
        if intact and _hold(copy, holder):
            return copy
    return None


def _make_copy(
    location_dir: Path,
    name: str,
    listing: Listing,
    download: Download,
    holder: object,
    durable: bool,
) -> Path:
    partial = location_dir / "partial"
    shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was killed.
    folder = partial / "files" / name
    try:
        folder.mkdir(parents=True)
        for within in {path.rpartition("/")[0] for path in listing} - {""}:
            (folder / within).mkdir(parents=True, exist_ok=True)
        older = {
            path: copy / "files" / name / path
            for copy in _copies(location_dir)
            for path, stamp in _intact_files(copy, name).items()
            if listing.get(path) == stamp
        }
        _fill(folder, listing, older, download, durable)
        manifest = {path: [*listing[path], _state(folder, path)] for path in listing}
        (partial / "manifest").write_text(json.dumps(manifest))
        prefix = _digest(sorted(listing.items()))
        copy = partial.rename(location_dir / f"{prefix}-{uuid.uuid4().hex[:8]}")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if not _hold(copy, holder):  # A sweep for room took it at once.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return copy


def _fill(
    folder: Path, listing: Listing, older: Mapping[str, Path], download: Download, durable: bool
) -> None:
    def fetch_file(path: str) -> None:
        target = folder / path
        try:
            copy_file(older[path], target)
            shutil.copymode(older[path], target)
        except (KeyError, FileNotFoundError):
            download(path, target)
        if durable:
            with target.open("rb") as file:
                os.fsync(file)  # Or a power cut could keep the rename and lose the content.

    files = [path for path in listing if not path.endswith("/")]
    if not durable and sum(size for size, _ in listing.values()) < _WORTH_THREADS_BYTES:
        for path in files:
            fetch_file(path)
        return
    pool = ThreadPoolExecutor(PARALLEL_FILES, "download")
    try:
        for future in as_completed([pool.submit(fetch_file, path) for path in files]):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _intact_files(copy: Path, name: str) -> dict[str, tuple[int, str]]:
    """The part of a copy's listing that is still as it was downloaded."""
    try:
        manifest = json.loads((copy / "manifest").read_text())
    except (FileNotFoundError, ValueError):
        return {}
    found, folder = {}, copy / "files" / name
    for path, (size, tag, state) in manifest.items():
        with contextlib.suppress(OSError):
            if _state(folder, path) == state:
                found[path] = (size, tag)
    return found


def _state(folder: Path, path: str) -> list[int]:
    """What shows that a file has changed. A folder has none, since Python adds __pycache__."""
    info = os.stat(f"{folder}/{path}")
    return [] if path.endswith("/") else [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def _hold(copy: Path, holder: object) -> bool:
    """Keep a copy from deletion. False if it was deleted first."""
    if len(_held) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
        _allow_more_descriptors()
    try:
        descriptor = os.open(copy, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    exists = (copy / "manifest").exists()
    # Another thread, or an earlier call, may hold the copy already.
    if not exists or _held.setdefault(holder, {}).setdefault(copy, descriptor) != descriptor:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        os.utime(copy)
    return exists


def _allow_more_descriptors() -> None:
    """A pool holds a copy for each of thousands of models."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def delete_if_unused(folder: Path, marker: str) -> None:
    """Delete a folder unless a process has a shared lock on it. `marker` marks it as complete."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / marker).unlink(missing_ok=True)  # First, so that nobody uses the remains.
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def exclusive_lock(path: Path) -> Iterator[int]:
    """Wait for the lock on a file, and hold it for the block. Yields the file's descriptor."""
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield lock.fileno()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A child forked meanwhile would keep it past a close.


def _copies(location_dir: Path) -> list[Path]:
    return sorted(path for path in location_dir.iterdir() if "-" in path.name)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
