"""A load that fails, or is called off, leaves nothing of the model behind."""

import threading

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.client import background, until
from tests.support.repository import io

WARM_UP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""


@pytest.fixture
def client(serve):
    client = serve(model_control_mode="explicit")
    client.server.host.shares_process = True
    return client


def model(repo, folder, config="", initialize="pass", execute="1 / 0", **options):
    """It leaves a file in `folder` when it has started, is finalized, and is freed."""
    body = f"""
        def note(self, what):
            pathlib.Path("{folder}", what + self.version).touch()
        def initialize(self, args):
            type(self).kept, self.version = self, args["model_version"]
            self.note("started")
            {initialize}
        def execute(self, requests):
            {execute}
        def finalize(self):
            self.note("finalized")
        def __del__(self):
            self.note("freed")
    """
    repo.python("m", io() + config, body, **options)


def released(folder, version=1):
    return all((folder / f"{what}{version}").exists() for what in ("finalized", "freed"))


@pytest.mark.parametrize(
    ("config", "files"), [(WARM_UP, {}), ("", {"serve.yaml": "padding: {X: 0}"})]
)
def test_a_failure_after_initialize(repo, client, tmp_path, config, files):
    model(repo, tmp_path, config, files=files)
    before = set(threading.enumerate())
    with pytest.raises(InferenceServerException, match=r"warm-up|padding"):
        client.load("m")
    assert released(tmp_path)
    until(lambda: all(each.name != "instance" for each in set(threading.enumerate()) - before))


def test_one_version_fails_after_another_has_loaded(repo, client, tmp_path):
    fails = f"self.version == '2' and (wait_for('{tmp_path}/started1'), 1 / 0)"
    model(repo, tmp_path, "version_policy { all {} }", fails, versions=[1, 2])
    with pytest.raises(InferenceServerException, match="ZeroDivisionError"):
        client.load("m")
    until((tmp_path / "finalized1").exists)


@pytest.mark.parametrize("slow", ["initialize", "execute"])
def test_a_load_that_is_called_off(repo, client, tmp_path, slow):
    model(repo, tmp_path, WARM_UP, **{slow: f"self.note('waits'); wait_for('{tmp_path}/go')"})
    loading = background(client.load, "m")
    until((tmp_path / "waits1").exists)
    client.unload("m")
    assert loading.exception() and not (tmp_path / "finalized1").exists()
    (tmp_path / "go").touch()
    until(lambda: released(tmp_path))
