from types import SimpleNamespace

import pytest

from serve_app.data_plane import DataPlane, Model
from serve_app.errors import RequestError
from serve_app.repository.config import ModelConfig
from serve_app.settings import Settings


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("running", "failed"), [(True, []), (False, []), (True, ["broken"])])
def test_readiness(strict, running, failed):
    plane = DataPlane(Settings(model_repository="models", strict_readiness=strict))
    plane.update([Model(ModelConfig(name="m"), 1, {}, SimpleNamespace(ready=running))], failed)
    assert plane.ready == (not strict or (running and not failed))
    assert plane.is_ready("m") == running and not plane.is_ready("broken")
    plane.stopping = True
    assert not plane.ready


def test_a_model_that_failed_is_told_from_an_unknown_one():
    plane = DataPlane(Settings(model_repository="models"))
    plane.update([], ["broken"])
    for name, says in (("broken", "failed to load"), ("other", "is unknown")):
        with pytest.raises(RequestError, match=says):
            plane.find(name)
