"""What a server keeps in the cluster's key-value store, which outlives any of its processes.

Every method blocks.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deployments import ray_compat
from serve_app.core.errors import LoadError
from serve_app.core.version import __version__
from serve_app.links.channel import Address
from serve_app.repository.source import ModelSource
from serve_app.storage.fingerprints import digest_if_unchanged
from serve_app.storage.folder import ListedFolder
from serve_app.storage.snapshot import FolderSnapshot
from serve_app.storage.upload import Upload

_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class StateStore:
    server: str

    def _key(self, *parts: object) -> str:
        # Pickles are for the release that made them.
        return "\n".join(map(str, (self.server, __version__, *parts)))

    def _get(self, *parts: str) -> Any:
        data = ray_compat.kv_get(self._key(*parts))
        return pickle.loads(data) if data else None

    def manager_address(self) -> Address | None:
        address: Address | None = self._get("manager")
        return address

    def set_manager_address(self, address: Address) -> None:
        ray_compat.kv_put(self._key("manager"), pickle.dumps(address))

    def state_log(self) -> tuple[int, list[bytes]]:
        """The number of the current log of the manager's state, and its records."""
        log, records = self._get("state") or 0, list[bytes]()
        while record := ray_compat.kv_get(self._key("state", log, len(records))):
            records.append(record)
        return log, records

    def append_state(self, log: int, index: int, record: bytes) -> None:
        ray_compat.kv_put(self._key("state", log, index), record)

    def start_state_log(self, log: int, first_record: bytes) -> None:
        """Replace the log before this one."""
        ray_compat.kv_delete_prefix(self._key("state", log, ""))  # From a manager that died here.
        self.append_state(log, 0, first_record)
        ray_compat.kv_put(self._key("state"), pickle.dumps(log))
        ray_compat.kv_delete_prefix(self._key("state", log - 1, ""))

    def metrics(self) -> Any:
        return self._get("metrics")

    def set_metrics(self, pickled: bytes) -> None:
        ray_compat.kv_put(self._key("metrics"), pickled)

    def keep_files(self, load_id: str, source: ModelSource) -> None:
        """Move the files that a source has in memory to where any replica can fetch them."""
        if isinstance(upload := source.folder, Upload):
            self._keep_upload(load_id, upload.files)
            source.folder = StoredUpload(upload.location, upload.listing, self, load_id)
        if source.snapshot:
            source.snapshot = self._keep_snapshot(load_id, "model", source.snapshot)
        if source.backend_snapshot:
            source.backend_snapshot = self._keep_snapshot(
                load_id, "backend", source.backend_snapshot
            )

    def _keep_upload(self, load_id: str, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                ray_compat.kv_put(self._key("files", load_id, path, start), chunk)

    def upload_chunk(self, load_id: str, path: str, start: int) -> bytes:
        chunk = ray_compat.kv_get(self._key("files", load_id, path, start))
        if chunk is None:
            raise FileNotFoundError(f"the uploaded file {path!r} is no longer in the cluster")
        return chunk

    def _keep_snapshot(self, load_id: str, part: str, snapshot: FolderSnapshot) -> FolderSnapshot:
        import ray

        files = {path: snapshot.read(path) for path in snapshot.keeper.paths}
        ray_compat.kv_put(self._key("files", load_id, "", part), pickle.dumps(files))
        node = ray.get_runtime_context().get_node_id()
        return replace(snapshot, keeper=KeptInStore(tuple(files), self, load_id, part, node))

    def kept_file(self, load_id: str, part: str, path: str) -> bytes:
        files: dict[str, bytes] | None = self._get("files", load_id, "", part)
        if files is None:
            raise LoadError("it was unloaded")
        return files[path]

    def drop_files(self, load_id: str) -> None:
        ray_compat.kv_delete_prefix(self._key("files", load_id, ""))

    def clear(self) -> None:
        ray_compat.kv_delete_prefix(f"{self.server}\n")


@dataclass(frozen=True)
class StoredUpload(ListedFolder):
    store: StateStore
    load_id: str

    def read(self, relative: str) -> bytes:
        starts = range(0, self.listing[relative].size, _CHUNK_BYTES)
        return b"".join(self.store.upload_chunk(self.load_id, relative, start) for start in starts)


@dataclass(frozen=True)
class KeptInStore:
    """A snapshot's `Keeper` on a cluster."""

    paths: tuple[str, ...]
    store: StateStore
    load_id: str
    part: str
    node: str
    """The node that took the snapshot."""

    def read(self, relative: str) -> bytes:
        return self.store.kept_file(self.load_id, self.part, relative)

    def digest(self, path: Path, expected_identity: str, cache: Path) -> str:
        import ray

        task = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": self.node})
        try:
            return str(ray.get(task(digest_if_unchanged).remote(path, expected_identity, cache)))
        except ray.exceptions.RayError:
            return ""
