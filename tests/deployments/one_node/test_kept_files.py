"""What a node with a disk of its own gets from the node that loaded a model."""

import dataclasses
import shutil

import pytest

from deployments.discovery.state_store import StateStore
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.pinning import pin
from serve_app.repository.source import read_model
from serve_app.storage.fingerprints import identity, is_settled
from serve_app.storage.folder import LocalFolder
from tests.support import edits
from tests.support.client import until


def test_weights_that_were_not_hashed_are_compared_with_the_originals(repo, tmp_path):
    file = edits.save(repo.path / "m/1/model.onnx", megabytes=1)
    until(lambda: is_settled(file.stat()))
    settings = Settings(model_repository=repo.path, model_defaults={"load": "on_demand"})
    source = pin(read_model(LocalFolder(str(repo.path / "m")), settings), tmp_path, 10_000)
    StateStore("kept").keep_files("id", source)
    assert source.snapshot.listing["1/model.onnx"].tag == identity(file.stat())

    # Another path stands in for the same path on the other node's disk.
    theirs = shutil.copytree(repo.path / "m", tmp_path / "theirs") / "1/model.onnx"

    class AtTheHead:
        paths = ()

        def digest(self, path, *more):
            return source.snapshot.keeper.digest(file, *more)

    origin = LocalFolder(str(theirs.parents[1]))
    there = dataclasses.replace(source.snapshot, origin=origin, keeper=AtTheHead())
    assert (there.localize(tmp_path / "a", 1) / "1/model.onnx").read_bytes() == file.read_bytes()
    edits.edit(theirs)
    with pytest.raises(LoadError, match="has changed since"):
        there.localize(tmp_path / "b", 1)
    edits.edit(file)
    with pytest.raises(LoadError, match="has changed since"):
        there.localize(tmp_path / "c", 1)
