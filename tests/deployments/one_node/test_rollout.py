"""A rollout on two ingresses."""

from tests.support import cluster
from tests.support.client import until
from tests.support.repository import io
from tests.support.telemetry import scrape
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"


def test_a_rollout_and_its_way_back_fail_no_request(repo):
    options = {"serve.yaml": "traffic: {1: 100, 2: 0}"}
    answer = "reply(Y=np.int32([int(self.args['model_version'])]))"
    folder = repo.each("m", io() + CPU, answer, versions=(1, 2), files=options)
    flags = ("--model-control-mode=explicit", "--load-model=m", "--ingress-replicas=2")

    def answered(version):
        return scrape(server.client)("nv_inference_request_success", version=str(version))

    with (
        cluster.Deployed(repo, *flags) as server,
        Traffic(server.client, "m", clients=4) as traffic,
    ):
        replicas = set(cluster.pids(server.app, "m"))
        for first, second in ((90, 10), (0, 100), (90, 10), (100, 0)):
            (folder / "serve.yaml").write_text(
                f"traffic: {{1: {first}, 2: {second}}}\nshadow: {{2: 5}}"
            )
            server.client.load("m")
            before = {1: answered(1), 2: answered(2)}
            until(lambda before=before: answered(1) + answered(2) > sum(before.values()) + 300)
            traffic.seen.clear()
            traffic.go_on(300)
            assert traffic.seen == {n for n, weight in ((1, first), (2, second)) if weight}
            for version, weight in ((1, first), (2, second)):
                assert (answered(version) - before[version] > 8) == bool(weight)
        assert set(cluster.pids(server.app, "m")) == replicas and len(replicas) == 2
        assert scrape(server.client)("nv_inference_request_failure") == 0
