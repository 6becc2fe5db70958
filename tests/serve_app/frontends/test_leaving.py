"""An ingress that stops, with and without a sibling on its ports."""

from tests.support.client import Gate, background, until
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
