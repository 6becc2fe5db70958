import shutil
import tempfile

import pytest
import ray
from ray import serve


@pytest.fixture(scope="package", autouse=True)
def cluster():
    """One node with three logical GPUs."""
    folder = tempfile.mkdtemp(prefix="m")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        ray.init("local", num_gpus=3, include_dashboard=False, log_to_driver=False)
        serve.start(proxy_location="Disabled")
        yield
        ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)
