import os
import shutil
import threading
import time

import pytest

from serve_app.core.errors import LoadError
from serve_app.storage import fingerprints, node_cache, snapshot
from serve_app.storage.folder import LocalFolder
from serve_app.storage.snapshot import FolderSnapshot
from tests.support.client import until

WEIGHTS = bytes(range(256)) * 4
EDITED = WEIGHTS[:700] + b"new" + WEIGHTS[703:]


@pytest.fixture
def folder(repo):
    folder = repo.add("m", None, {"1/model.py": "old", "1/weights": WEIGHTS, "2/x": ""})
    until(lambda: fingerprints.is_settled((folder / "1/weights").stat()))
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(params=["small", "large", "unhashed"])
def size(request, monkeypatch):
    """How the weights count."""
    if request.param != "small":
        monkeypatch.setattr(fingerprints, "LARGE_BYTES", 100)
        monkeypatch.setattr(snapshot, "LARGE_BYTES", 100)
    return request.param


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], fingerprints.digest_of_file
    monkeypatch.setattr(fingerprints, "digest_of_file", lambda f: names.append(f.name) or real(f))
    return names


def take(folder, cache, size="small"):
    most_hashed = 0 if size == "unhashed" else 2**30
    return FolderSnapshot.take(LocalFolder(str(folder)), [1], cache, 10, most_hashed)


def overwrite(file, data):
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_outlasts_every_change_to_the_folder(folder, cache, size):
    taken = take(folder, cache, size)
    copy = taken.localize(cache, 1)
    overwrite(folder / "1/weights", EDITED)
    assert (copy / "1/weights").read_bytes() == WEIGHTS
    shutil.rmtree(folder)
    assert taken.localize(cache, 1) == copy
    assert copy.name == "m" and os.listdir(copy) == ["1"]


@pytest.mark.parametrize("edit", [lambda path: overwrite(path, b"new"), os.unlink])
def test_a_node_with_no_copy_gets_kept_code_and_no_added_file(folder, cache, edit):
    (folder / "1/model.py").chmod(0o755)
    taken = take(folder, cache)
    edit(folder / "1/model.py")
    (folder / "1/added.py").touch()
    copy = taken.localize(cache, 1) / "1"
    assert sorted(os.listdir(copy)) == ["model.py", "weights"]
    assert (copy / "model.py").read_text() == "old" and os.access(copy / "model.py", os.X_OK)


def test_a_node_with_no_copy_refuses_edited_weights(folder, cache, size):
    taken = take(folder, cache, size)
    overwrite(folder / "1/weights", EDITED)
    with pytest.raises(LoadError, match=r"'1/weights' has changed since .* load the model again"):
        taken.localize(cache, 1)


@pytest.mark.parametrize("size", ["small", "large"], indirect=True)
def test_the_same_bytes_in_a_new_file_are_taken(folder, cache, size, tmp_path):
    taken = take(folder, cache, size)
    shutil.copytree(folder.rename(tmp_path / "before"), folder)
    assert (taken.localize(cache, 1) / "1/weights").read_bytes() == WEIGHTS


@pytest.mark.parametrize("size", ["large", "unhashed"], indirect=True)
def test_a_write_between_the_check_and_the_copy_is_noticed(folder, cache, size, monkeypatch):
    def copy_edited(source, target, real=node_cache.copy_file):
        if source.name == "weights":
            overwrite(source, EDITED)
            real(source, target)
            overwrite(source, WEIGHTS)
        else:
            real(source, target)

    taken = take(folder, cache, size)
    monkeypatch.setattr(node_cache, "copy_file", copy_edited)
    with pytest.raises(LoadError, match="'1/weights' has changed"):
        taken.localize(cache, 1)


def test_a_copy_that_was_edited_is_made_again(folder, cache):
    taken = take(folder, cache)
    spoiled = taken.localize(cache, 1) / "1/weights"
    until(lambda: fingerprints.is_settled(spoiled.stat()))
    overwrite(spoiled, EDITED)
    assert (taken.localize(cache, 1) / "1/weights").read_bytes() == WEIGHTS


@pytest.mark.parametrize(("size", "times"), [("large", 1), ("unhashed", 0)], indirect=["size"])
def test_large_weights_are_hashed_once_at_most(folder, cache, size, times, hashed):
    for code in ("old", "old", "new"):
        (folder / "1/model.py").write_text(code)
        for _replica in range(2):
            copy = take(folder, cache, size).localize(cache, 1)
            assert (copy / "1/model.py").read_text() == code
    assert hashed.count("weights") == times


def test_a_copy_goes_once_it_has_been_unused_for_a_day(folder, repo, cache):
    def copy_of(name, days_ago, is_held=False):
        holder = object()
        copy = take(repo.add(name, None, {"1/x": "x"}), cache).localize(cache, 1, holder)
        if not is_held:
            node_cache.release(holder)
        os.utime(copy.parents[1], (time.time() - days_ago * 24 * 3600,) * 2)
        return copy

    copies = [copy_of("old", 2), copy_of("recent", 0.5), copy_of("held", 2, is_held=True)]
    (cache / "local/swept").unlink()
    take(folder, cache).localize(cache, 1)
    until(lambda: not any(each.name == "sweep" for each in threading.enumerate()))
    assert [copy.exists() for copy in copies] == [False, True, True]


def test_a_full_disk_costs_the_unused_copies_and_then_says_what_to_do(folder, cache, monkeypatch):
    unused = take(folder, cache).localize(cache, 1, holder="replica")
    node_cache.release("replica")
    other = shutil.copytree(folder, folder.with_name("other"))
    usage = shutil.disk_usage(cache)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(node_cache, "_FICLONE", 0)
    monkeypatch.setattr(snapshot, "LARGE_BYTES", 100)
    with pytest.raises(LoadError, match=r"No space left.*model_cache_directory.*copy_files: false"):
        take(other, cache).localize(cache, 1)
    assert not unused.exists()
