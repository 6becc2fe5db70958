"""Model repositories in object stores. These objects hold only URLs, so they can go to any node."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from obstore.exceptions import BaseError

from serve_app.config.store_url import StoreUrl, parse_url
from serve_app.core.errors import LoadError, TransientLoadError, is_transient
from serve_app.core.log import logger, printable
from serve_app.storage.folder import IGNORED, Folder, ListedFolder, Stamp, stays_inside
from serve_app.storage.retries import with_retries
from serve_app.storage.store_client import CHANGED, Store

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

CHUNK_BYTES = 1 << 20

_NO_ETAG = "modified "


@dataclass(frozen=True)
class RemoteRoot:
    location: str

    def names(self) -> list[str]:
        url = parse_url(self.location)
        with _reading(f"the model repository {self.location}"):
            found = with_retries(url, lambda store: store.list_with_delimiter(url.key or None))
            if url.key and not (found["common_prefixes"] or found["objects"]):
                raise OSError("no object has that prefix")
        names = [_relative_key(url.key, prefix) for prefix in found["common_prefixes"]]
        files = {_relative_key(url.key, item["path"]) for item in found["objects"]}
        if "config.pbtxt" in files and any(name.isdigit() for name in names):
            hint = "the repository is the folder that holds it"
            raise LoadError(f"{self.location} is one model; {hint}")
        return [name for name in names if stays_inside(name)]

    def folder(self, name: str) -> Folder:
        location = f"{self.location}/{name}"
        with _reading(location):
            if "/" in name or not stays_inside(name):
                raise OSError("that is not the name of a folder")
            url = _child_url(self.location, name)
            return RemoteFolder(location, with_retries(url, lambda store: _listing(store, url)))


class RemoteFolder(ListedFolder):
    def read(self, relative: str) -> bytes:
        content = io.BytesIO()
        self._copy(relative, content)
        return content.getvalue()

    def download(self, relative: str, target: Path) -> None:
        with target.open("wb") as file:
            self._copy(relative, file)

    def _copy(self, relative: str, file: BinaryIO) -> None:
        if relative not in self.listing or relative.endswith("/"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(relative))
        root, _, name = self.location.rpartition("/")
        url, stamp = _child_url(root, f"{name}/{relative}"), self.listing[relative]
        try:
            while True:
                with_retries(url, lambda store: _resume(store, url, stamp, file))
                if file.tell() == stamp.size:
                    return
        except OSError as error:
            raise OSError(printable(f"{self.path(relative)} cannot be read: {error}")) from None


def _resume(store: Store, url: StoreUrl, stamp: Stamp, file: BinaryIO) -> None:
    """Add more of an object to a file. A transfer that breaks fails only if it got no further."""
    start = file.tell()
    options: GetOptions = {} if stamp.tag.startswith(_NO_ETAG) else {"if_match": stamp.tag}
    if start:
        options["range"] = (start, stamp.size)
    answer = store.get(url.key, options=options)
    was_replaced = stamp.tag.startswith(_NO_ETAG) and stamp.tag != _time_tag(answer.meta)
    if was_replaced or answer.meta["size"] != stamp.size:
        raise OSError(CHANGED)
    try:
        for chunk in answer.stream(CHUNK_BYTES):
            file.write(memoryview(chunk))
    except BaseError:
        if file.tell() == start:
            raise
    if (done := file.tell()) != stamp.size and not start < done < stamp.size:
        raise OSError(f"the server sent {done} of its {stamp.size} bytes")


def _listing(store: Store, url: StoreUrl) -> dict[str, Stamp]:
    objects = store.list(url.key).collect()
    if not objects:
        raise OSError("no object has that prefix")
    files = {}
    for item in objects:
        path = _relative_key(url.key, item["path"])
        if stays_inside(path):
            files[path] = Stamp(item["size"], item["e_tag"] or _time_tag(item))
    folders = {path[:end] for path in files for end, char in enumerate(path) if char == "/"}
    files = {path: stamp for path, stamp in files.items() if IGNORED not in path.split("/")}

    # obstore drops the / that ends a marker's key, which then looks like an empty file's.
    unsure = [path for path, stamp in files.items() if not stamp.size and path not in folders]
    for parent in {f"{url.key}/{path}".rpartition("/")[0] for path in unsure}:
        prefixes = store.list_with_delimiter(parent)["common_prefixes"]
        folders |= {_relative_key(url.key, prefix) for prefix in prefixes}

    for path in folders & files.keys():
        if files.pop(path).size:
            hidden = printable(f"{url.location}/{path}")
            logger.warning("the object %s is left out: a folder has the same name", hidden)
    kept = (path for path in folders if stays_inside(path) and IGNORED not in path.split("/"))
    return dict(sorted((files | {f"{path}/": Stamp(0, "") for path in kept}).items()))


def _time_tag(meta: "ObjectMeta") -> str:
    """In whole seconds, since a listing has fractions and a download's header has none."""
    return f"{_NO_ETAG}{meta['last_modified'].replace(microsecond=0)}"


def _child_url(root: str, path: str) -> StoreUrl:
    """The URL of a path in a repository. `path` is not parsed: it may hold URL syntax."""
    url = parse_url(root)
    return url._replace(key=f"{url.key}/{path}".removeprefix("/"))


def _relative_key(prefix: str, key: str) -> str:
    """A key relative to a prefix. Empty for the prefix itself, and for a key outside it."""
    start = f"{prefix}/" if prefix else ""
    return key.removeprefix(start) if key.startswith(start) else ""


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = TransientLoadError if is_transient(str(error)) else LoadError
        raise kind(printable(f"{what} cannot be read: {error}")) from None
