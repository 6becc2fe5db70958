import shutil
import tempfile

import pytest
import ray
from ray import serve

from tests.support.client import free_port
from tests.support.s3 import S3Server


@pytest.fixture(scope="package", autouse=True)
def proxy_port():
    """One node with three logical GPUs. Gives the port of Serve's own proxy."""
    folder = tempfile.mkdtemp(prefix="m")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_preload_python_modules", "deployments.serve_without_pandas")  # For speed.
        patch.delenv("HF_HUB_OFFLINE", raising=False)  # A test has a Hub of its own.
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in S3Server.environment.items():
            patch.setenv(name, value)
        ray.init("local", num_gpus=3, include_dashboard=False, log_to_driver=False)
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        yield port
        ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)
