"""A Serve config whose repository is out of reach at the start."""

import numpy as np
from ray import serve

from deployments import application
from deployments.app import build_app
from deployments.ray_compat import begin_deploying
from serve_app.storage import retries
from tests.support.client import Client, free_ports, until
from tests.support.s3 import S3Server


def test_the_start_is_retried_and_the_status_says_why(repo, tmp_path, monkeypatch):
    class ImpatientManager(application.Manager):
        async def __init__(self, *args):
            retries.RETRY_FOR_S = 0
            await super().__init__(*args)

    def status():
        return serve.status().applications["outage"]

    monkeypatch.setattr(application, "Manager", ImpatientManager)
    repo.constant("m", 7, "instance_group { kind: KIND_CPU }")
    with S3Server() as s3:
        ports = free_ports()
        args = {"model_repository": s3.upload(repo.path), "model_cache_directory": tmp_path}
        try:
            with s3.down():
                begin_deploying("outage", build_app(args | ports), wait_for_deployments=True)
                until(lambda: "Manta keeps trying" in status().deployments["ingress"].message)
                assert s3.address in status().deployments["ingress"].message
            until(lambda: status().status != "DEPLOYING")
            assert status().status == "RUNNING"
            assert Client(**ports).infer("m", {"X": np.int32([1])})["Y"] == 7
        finally:
            serve.delete("outage")
