import os
import subprocess
import sys
import threading

import pytest

from serve_app.storage.node_cache import fetch
from tests.support.client import background, until
from tests.support.repository import ROOT

LOCATION = "s3://bucket/models/m"
LISTING = {"config.pbtxt": (1, "a"), "1/": (0, ""), "1/model.py": (1, "b"), "empty/": (0, "")}

REPLICA = """
import pathlib, sys, time
from serve_app.storage.node_cache import fetch

folder, tag, pause = pathlib.Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])

def download(path, target):
    target.write_text("half")
    with (folder / "downloads").open("a") as log:
        print(path, file=log)
    time.sleep(pause)
    target.write_text(tag)

print(fetch(folder / "cache", "s3://bucket/models/m", {"f": (1, tag)}, download), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def get(tmp_path):
    """Fetches files whose content is their tag."""

    def get(listing=LISTING, location=LOCATION, before=lambda path: None):
        def download(path, target):
            before(path)
            get.downloads.append(path)
            target.write_text(listing[path][1])

        get.downloads = []
        return fetch(tmp_path / "cache", location, listing, download)

    return get


@pytest.fixture
def replica(tmp_path):
    processes = []

    def start(tag, pause=0):
        command = [sys.executable, "-c", REPLICA, tmp_path, tag, str(pause)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        end(process)


def end(process):
    with process:
        process.kill()


def contents(folder):
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.read_text() if p.is_file() else None for p in paths}


def test_a_copy_is_made_once(get):
    folder = get()
    assert folder.name == "m"
    assert contents(folder) == {"config.pbtxt": "a", "1": None, "1/model.py": "b", "empty": None}
    (folder / "1/__pycache__").mkdir()
    descriptors = len(os.listdir("/dev/fd"))
    assert get() == folder
    assert not get.downloads
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_processes_share_one_download(replica, tmp_path):
    replicas = [replica("a", pause=0.3) for _ in range(4)]
    assert len({process.stdout.readline() for process in replicas}) == 1
    assert (tmp_path / "downloads").read_text() == "f\n"


def test_files_come_several_at_a_time(get):
    together = threading.Barrier(2, timeout=20)
    get(before=lambda path: together.wait())


def test_a_killed_download_leaves_no_copy(get, replica, tmp_path):
    process = replica("a", pause=60)
    until((tmp_path / "downloads").exists)
    end(process)
    assert contents(get({"f": (1, "a")})) == {"f": "a"}
    assert "half" not in contents(tmp_path / "cache").values()


def test_a_failed_download_leaves_nothing(get, tmp_path):
    def fail(path):
        if path == "1/model.py":
            raise OSError("denied")

    with pytest.raises(OSError, match="denied"):
        get(before=fail)
    assert [path.name for path in tmp_path.glob("cache/*/*")] == ["lock"]
    assert contents(get())["1/model.py"] == "b"


def test_a_copy_stays_while_any_of_its_processes_lives(get, replica):
    first, second = replica("a"), replica("a")
    (old,) = {process.stdout.readline().strip() for process in (first, second)}
    elsewhere = replica("b")
    end(first)
    other = elsewhere.stdout.readline().strip()
    end(elsewhere)
    mine = get({"f": (1, "c")})
    assert os.listdir(old) == ["f"]
    assert not os.path.exists(other)

    end(second)
    get({"f": (1, "d")}, location=LOCATION + "2")
    assert os.path.exists(old)
    get({"f": (1, "d")})
    assert not os.path.exists(old)
    assert contents(mine) == {"f": "c"}


def test_only_what_changed_is_downloaded(get):
    old = get()
    new = get(LISTING | {"config.pbtxt": (1, "c")})
    assert get.downloads == ["config.pbtxt"]
    assert (contents(old)["config.pbtxt"], contents(new)["config.pbtxt"]) == ("a", "c")
    assert contents(new)["1/model.py"] == "b"
    assert not (old / "1/model.py").samefile(new / "1/model.py")


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: path.write_text("written over")])
def test_a_spoiled_file_is_downloaded_again(get, spoil):
    spoil(get() / "1/model.py")
    assert contents(get())["1/model.py"] == "b"
    assert get.downloads == ["1/model.py"]


def test_a_copy_does_not_wait_for_the_download_of_another(get):
    folder = get()
    started, finish = threading.Event(), threading.Event()
    other = background(get, {"2/f": (1, "a")}, before=lambda _: (started.set(), finish.wait(30)))
    assert started.wait(20)
    assert get() == folder
    assert not other.done()
    finish.set()
    assert contents(other.result()) == {"2": None, "2/f": "a"}


@pytest.mark.parametrize("name", ["manifest", "lock", "a b*[c]{0}%s$HOME", "~", "-é\udcff"])
def test_names_are_only_text(get, name):
    listing = {f"{name}/{name}": (1, "a")}
    folder = get(listing, f"s3://bucket/{name}")
    assert folder.name == name
    assert (folder / name / name).read_text() == "a"
    assert get(listing, f"s3://bucket/{name}") == folder


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "", "a\0"])
def test_no_path_leaves_the_folder(get, path):
    with pytest.raises(OSError, match="is not a path within a folder"):
        get({path: (1, "a")})
