"""An ingress that stops, with and without a sibling on its ports."""

import http.client
from contextlib import closing

import grpc
import pytest

from tests.support.client import Gate, background, until
from tests.support.local import run
from tests.support.pipelines import flood, unread_stream
from tests.support.traffic import Traffic


def test_siblings_relieve_one_another_without_failing_a_request(repo, serve):
    repo.constant("m", 1)
    client = serve()
    server = client.server
    with Traffic(client, "m", clients=4) as traffic:
        for _ in range(5):
            server.hand_over()
            traffic.go_on(100)


def test_the_last_one_fails_its_probe_first_and_then_refuses(repo, serve, tmp_path):
    repo.gated()
    repo.constant("m", 1)
    client, gate = serve(ingress_drain_secs=2), Gate(tmp_path / "gate")
    assert client.raw("/-/healthz")[1] == b"success"
    held = gate.enter(client, protocol="http")
    stopped = background(client.server.stop, 60)
    until(lambda: client.raw("/-/healthz")[0].status == 503)
    assert client.call("/v2/models/m/generate", {"X": 1})[0] == 200
    until(lambda: client.call("/v2/models/m/generate", {"X": 1})[0] == 503)
    assert client.raw("/-/healthz")[0].status == 503
    gate.open()
    assert held.result()["Y"].shape == (1, 3) and stopped.result() is None


def test_a_stop_ends_open_streams_so_that_they_do_not_look_whole(repo, serve, tmp_path):
    flood(repo, "grpc")
    flood(repo, "http")
    client, tallies = serve(), [tmp_path / name for name in ("grpc", "http")]
    connection = http.client.HTTPConnection(client.host, client.http_port, timeout=60)
    connection.request("POST", "/v2/models/http/generate_stream", f'{{"X": "{tallies[1]}"}}')
    with closing(connection), unread_stream(client, "grpc", bytes(tallies[0])) as responses:
        events = connection.getresponse()
        next(responses)
        run(client.server.frontends.stop(0.3))
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            list(responses)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            events.read()
    until(lambda: all(tally.with_suffix(".cancelled").exists() for tally in tallies))
