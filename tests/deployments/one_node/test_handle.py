import time

import numpy as np
import pytest
import ray

from deployments.handle import connect
from serve_app import RequestError
from tests.support import api_contract, cluster
from tests.support.repository import Repository

MB = 2**20


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("api"))
    api_contract.add_models(repo)
    flags = ["--model-control-mode=explicit", "--load-model=*", "--force-cpu=true"]
    with cluster.Deployed(repo, *flags) as server, connect(server.app) as handle:
        yield handle


class TestOnACluster(api_contract.ApiContract):
    pass


def test_a_task_passes_an_object_ref_that_is_not_stored_again(api):
    @ray.remote(num_cpus=0)
    def call(handle, references):
        return handle.infer("twice", {"X": references[0]}, outputs=["Y"])["Y"].sum()

    reference, before = ray.put(np.ones(4 * MB, np.int32)), cluster.store().cumulative_created_bytes
    assert ray.get(call.remote(api, [reference])) == 8 * MB
    # Only the output is stored, on its way from the ingress.
    assert round((cluster.store().cumulative_created_bytes - before) / (16 * MB)) == 1
    assert api.infer("twice", {"X": ray.put(np.int32([2]))})["Y"] == 4
    assert api.infer("twice", {"X": np.ones(MB, np.int32)})["Y"].sum() == 2 * MB


def test_an_object_ref_is_waited_for_in_the_background(api, tmp_path):
    @ray.remote(num_cpus=0)
    def late(path):
        deadline = time.monotonic() + 60
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return np.int32([int(path.read_text())])

    x = {"X": late.remote(tmp_path / "x")}
    call = api.submit("twice", x)
    with pytest.raises(TimeoutError):
        api.infer("twice", x, timeout=0.1)
    assert not call.done()
    (tmp_path / "new").write_text("3")
    (tmp_path / "new").rename(tmp_path / "x")
    assert call.result(60)["Y"] == 6
    with pytest.raises(RequestError, match="input 'X' failed: IsADirectoryError"):
        api.infer("twice", {"X": late.remote(tmp_path)})


def test_an_application_that_is_not_there():
    with pytest.raises(RequestError, match="cannot reach 'absent'"):
        connect("absent")
