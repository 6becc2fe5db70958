"""One contract, over each kind of link."""

import os
import signal

import numpy as np
import psutil
import pytest
from ray import serve
from tritonclient.utils import InferenceServerException

from serve_app.core.tensors import DTYPES
from tests.support import cluster
from tests.support.client import PROTOCOLS, Gate, background, until
from tests.support.pipelines import flood, unread_stream
from tests.support.repository import Repository, io
from tests.support.stream_contract import StreamContract

CPU = "instance_group { kind: KIND_CPU }"
MB = 2**20


@pytest.fixture(scope="module", params=["local", "tcp", "actor calls"])
def server(request, tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("links"))
    repo.echo().rename(repo.path / "mirror")
    repo.gated("pair", "instance_group { kind: KIND_CPU count: 2 }")
    repo.gated(more=CPU + "dynamic_batching {}")
    repo.each("resize", io(dims=[-1]), "reply(Y=np.resize(get(r).__iadd__(1), get(r)[0] - 1))")
    flood(repo)
    unready = tmp_path_factory.mktemp("signals") / "unready"
    with (repo.path / "flood/1/model.py").open("a") as code:
        code.write(f"    def is_ready(self): return not os.path.exists('{unready}')\n")
    link = request.param
    flags = [f"--local-link={link == 'local'}", f"--tcp-link={link == 'tcp'}", "--force-cpu=true"]
    flags += cluster.conformance_flags()
    if link != "local":  # For speed, conformance's own models share a pool.
        flags.append("--model-defaults={pool: main, pool_python: true}")
        for folder in repo.path.iterdir():
            (folder / "serve.yaml").write_text("pool: none")
    with cluster.Deployed(repo, *flags) as server:
        server.link, server.has_socket = link, link != "actor calls"
        server.unready = unready
        yield server


@cluster.needs_conformance
def test_conformance(server):
    control = ["control"] if server.has_socket else []
    cluster.check_conformance(server, "core", "pipelines", "operations", *control)


def test_a_slow_reader_slows_the_producer(server, tmp_path):
    StreamContract().test_a_slow_reader_slows_the_producer(
        server.client, tmp_path, "flood", unread_stream
    )


def test_the_models_own_readiness_is_asked(server):
    server.unready.touch()
    was_ready = server.client.is_ready("/v2/models/flood/ready")
    server.unready.unlink()
    assert not was_ready and server.client.is_ready("/v2/models/flood/ready")


def test_the_setting_decides_whether_there_is_a_socket(server):
    (pid,) = until(lambda: cluster.pids(server.app, "mirror"))
    paths = [connection.laddr for connection in psutil.Process(pid).net_connections("unix")]
    assert any(path.endswith(".socket") for path in paths) == (server.link == "local")
    (ingress,) = cluster.pids(server.app, "ingress")
    server.client.infer("mirror", {"INT32": np.int32([[1]])})
    assert len(cluster.ports_reached(ingress, pid)) == 1 + (server.link == "tcp")


@pytest.mark.parametrize("width", [0, 3, MB])
def test_every_datatype_crosses(server, width):
    arrays = {name: np.ones((1, width), dtype) for name, dtype in DTYPES.items()}
    arrays["BYTES"] = np.array([[b"\xff" * width, b""]], object)
    got = server.client.infer("mirror", arrays)
    for name, array in arrays.items():
        assert got[f"out_{name}"].dtype == array.dtype
        assert np.array_equal(got[f"out_{name}"], array)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("sent", "returned"), [(4 * MB, 1), (1, 4 * MB), (4 * MB, 4 * MB)])
def test_large_tensors_take_the_socket_or_else_the_store(server, protocol, sent, returned):
    before = cluster.store()
    got = server.client.infer("resize", {"X": np.full(sent, returned, np.int32)}, protocol)["Y"]
    assert got.shape == (returned,) and (got == returned + 1).all()
    stored = cluster.store().cumulative_created_bytes - before.cumulative_created_bytes
    assert round(stored / MB) == (0 if server.has_socket else round(4 * (sent + returned) / MB))
    until(lambda: cluster.store().object_store_bytes_used <= before.object_store_bytes_used)


@pytest.mark.parametrize("count", [2, 2**16])
def test_many_strings_take_the_store_where_few_take_a_socket(server, count):
    before = cluster.store().cumulative_created_bytes
    sent = np.full((1, count), b"a" * (2 * MB // count - 4), object)
    assert np.array_equal(server.client.infer("mirror", {"BYTES": sent})["out_BYTES"], sent)
    stored = cluster.store().cumulative_created_bytes - before
    assert round(stored / MB) == (0 if server.has_socket and count == 2 else 4)


def test_many_callers_each_get_their_own_answer(server):
    def ask(number):
        width = [1, 50_000, 300_000, 2 * MB if number < 40 else 9][number % 4]
        x = np.full((1, width), number, np.int32)
        got = server.client.infer("mirror", {"INT32": x}, PROTOCOLS[number // 4 % 2])
        return np.array_equal(got["out_INT32"], x)

    assert all(call.result() for call in [background(ask, number) for number in range(200)])


def test_no_response_waits_for_a_busy_replica(server, tmp_path):
    gate = Gate(tmp_path / "gate")
    held = gate.enter(server.client, "pair")
    others = {server.client.infer("pair", Gate.OPEN)["Y"][0, 0] for _ in range(5)}
    gate.open()
    assert len(others) == 1 and held.result()["Y"][0, 0] not in others


def test_a_deadline_removes_the_request_from_the_replicas_queue(server, tmp_path):
    first, second = Gate(tmp_path / "first"), Gate(tmp_path / "second")
    held = first.enter(server.client)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        server.client.infer("gated", second.input, client_timeout=0.3)
    server.client.infer("pair", Gate.OPEN)  # By the end of this round trip, the ingress knows.
    last = background(server.client.infer, "gated", Gate.OPEN)
    with pytest.raises(TimeoutError):
        last.result(1)
    first.open()
    assert last.result()["Y"][0].tolist() == (held.result()["Y"][0] + [0, 1, 0]).tolist()
    assert not second.reached


def test_a_dead_replica_fails_its_requests_and_is_replaced(server, tmp_path):
    (pid,) = until(lambda: cluster.pids(server.app, "gated"))
    logged = len(server.output)
    held = Gate(tmp_path / "gate").enter(server.client)
    os.kill(pid, signal.SIGKILL)
    assert "UNAVAILABLE" in str(held.exception()) and "died" in str(held.exception())
    until(lambda: set(cluster.pids(server.app, "gated")) - {pid})
    until(lambda: background(server.client.infer, "gated", Gate.OPEN).exception() is None)
    assert server.client.is_ready()
    until(lambda: "WARNING A replica of gated died" in server.output[logged:])


def test_a_stopping_replica_finishes_its_requests(server, tmp_path):
    gate = Gate(tmp_path / "gate")
    held = gate.enter(server.client)
    (app,) = (name for name in cluster.model_apps(server.app) if "~gated~" in name)
    deleted = background(serve.delete, app)
    until(lambda: not server.client.is_ready("/v2/models/gated/ready"))
    gate.open()
    assert held.result()["Y"].shape == (1, 3)
    deleted.result()
    server.client.unload("gated")
    server.client.load("gated")
    assert server.client.infer("gated", Gate.OPEN) and server.client.is_ready()
