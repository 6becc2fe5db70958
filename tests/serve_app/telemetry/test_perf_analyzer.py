"""Triton's load generator, unchanged."""

import re
import shutil
import subprocess

import pytest

from tests.support import pipelines
from tests.support.local import LocalServer
from tests.support.pipelines import ensemble, step
from tests.support.repository import Repository, io

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="needs perf_analyzer"),
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("measured"))
    repo.each("m", io(), "(time.sleep(0.001), reply(Y=get(r)))[1]")
    pipelines.total(repo)
    ensemble(repo, "e", io(), step("m", "X", "Y"))
    server = LocalServer(repo, allow_client_shm=True)
    yield server.client
    server.stop()


@pytest.mark.parametrize(
    "flags",
    [
        "-m m -i http --shared-memory system",
        "-m m -i grpc --shared-memory system",
        "-m total -i grpc --streaming",
        "-m e -i http",
    ],
)
def test_it_has_the_servers_breakdown(client, flags, tmp_path):
    port = client.grpc_port if "grpc" in flags else client.http_port
    command = f"perf_analyzer {flags} -u 127.0.0.1:{port} --input-data zero --request-count 40"
    done = subprocess.run(command.split(), capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Successful request count: [1-9]", done.stdout), done.stdout
    assert re.search(
        r"queue \d+ usec \+ compute input \d+ usec \+ compute infer [1-9]", done.stdout
    )
