import os
import shutil

import pytest

from serve_app.core.errors import LoadError
from serve_app.storage.folder import LocalFolder
from serve_app.storage.snapshot import KEPT_BYTES, FolderSnapshot


@pytest.fixture
def folder(tmp_path):
    for path, data in {
        "1/model.py": b"old",
        "1/weights": os.urandom(KEPT_BYTES),
        "2/x": b"",
    }.items():
        (tmp_path / "m" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / path).write_bytes(data)
    return tmp_path / "m"


def snapshot_of(folder):
    return FolderSnapshot.take(LocalFolder(str(folder)), 1)


def test_a_copy_of_the_same_files_and_other_versions_change_nothing(folder, tmp_path):
    snapshot = snapshot_of(folder)
    shutil.copytree(folder.rename(tmp_path / "before"), folder)
    (folder / "2/x").write_text("new")
    assert snapshot.is_on_disk()


@pytest.mark.parametrize("edit", [lambda path: path.write_text("broken"), os.unlink])
def test_edited_code_is_restored_beside_the_weights(folder, tmp_path, edit):
    snapshot = snapshot_of(folder)
    edit(folder / "1/model.py")
    assert not snapshot.is_on_disk()
    restored = snapshot.localize(tmp_path / "cache", 1)
    assert restored.name == "m" and (restored / "1/model.py").read_text() == "old"
    assert (restored / "1/weights").samefile(folder / "1/weights")


def test_changed_weights_are_named(folder):
    snapshot = snapshot_of(folder)
    (folder / "1/weights").unlink()
    (folder / "1/weights").write_bytes(os.urandom(KEPT_BYTES))
    with pytest.raises(LoadError, match="'1/weights' has changed since the model was loaded"):
        snapshot.is_on_disk()
