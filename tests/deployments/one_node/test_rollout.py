"""A rollout on two ingresses, and scoring on the cluster."""

import subprocess

import numpy as np
import pyarrow as pa
import ray
from pyarrow import parquet

from tests.support import cluster
from tests.support.client import until
from tests.support.processes import MANTA
from tests.support.repository import io
from tests.support.telemetry import scrape
from tests.support.traffic import Traffic

CPU = "instance_group { kind: KIND_CPU }"


def test_a_rollout_and_its_way_back_fail_no_request(repo):
    options = {"serve.yaml": "traffic: {1: 100, 2: 0}"}
    folder = repo.each("m", io() + CPU, versions=(1, 2), files=options)
    flags = ("--model-control-mode=explicit", "--load-model=m", "--ingress-replicas=2")

    def answered(version):
        return scrape(server.client)("nv_inference_request_success", version=str(version))

    with cluster.Deployed(repo, *flags) as server, Traffic(server.client, "m", clients=4):
        replicas = set(cluster.pids(server.app, "m"))
        for first, second in ((90, 10), (0, 100), (90, 10), (100, 0)):
            (folder / "serve.yaml").write_text(
                f"traffic: {{1: {first}, 2: {second}}}\nshadow: {{2: 5}}"
            )
            server.client.load("m")
            before = {1: answered(1), 2: answered(2)}
            until(lambda before=before: answered(1) + answered(2) > sum(before.values()) + 300)
            for version, weight in ((1, first), (2, second)):
                assert (answered(version) - before[version] > 8) == bool(weight)
        assert set(cluster.pids(server.app, "m")) == replicas and len(replicas) == 2
        assert scrape(server.client)("nv_inference_request_failure") == 0


def test_scoring_on_ray_data_keeps_the_order(repo, tmp_path):
    answer = "reply(Y=get(r) + (1 if 13 not in get(r) else None))"
    folder = repo.each("m", "max_batch_size: 256" + io("INT64") + CPU, answer)
    parquet.write_table(pa.table({"X": np.arange(5000)}), tmp_path / "in.parquet")
    files = [tmp_path / "in.parquet", tmp_path / "out.parquet"]
    address = ray.get_runtime_context().gcs_address
    subprocess.run([*MANTA, "score", folder, *files, "--ray-address", address], check=True)
    got = parquet.read_table(files[1])["Y"].to_pylist()
    assert got == [None if x == 13 else x + 1 for x in range(5000)]
