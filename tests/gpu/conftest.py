import pytest

from serve_app.core.gpu import driver


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not driver.usable_gpus():
        pytest.skip("needs a GPU")
