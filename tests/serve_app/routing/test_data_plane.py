import asyncio
from types import SimpleNamespace

import pytest

from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.core.errors import RequestError
from serve_app.core.model_id import ModelId
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.telemetry.recorder import Recorder


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("running", "failed"), [(True, []), (False, []), (True, ["broken"])])
def test_readiness(strict, running, failed):
    plane = DataPlane(
        Settings(model_repository="models", strict_readiness=strict), None, None, Recorder()
    )
    servable = SimpleNamespace(ready=running, submit=None, probe=lambda: asyncio.sleep(0, True))
    plane.update([ServedModel(plane, ModelId("m"), 1, ModelConfig(name="m"), {}, servable)], failed)
    assert plane.ready == (not strict or (running and not failed))
    assert [asyncio.run(plane.is_ready(name)) for name in ("m", "broken")] == [running, False]
    plane.stopping = True
    assert not plane.ready


def test_a_model_that_failed_is_told_from_an_unknown_one():
    plane = DataPlane(Settings(model_repository="models"), None, None, Recorder())
    plane.failed_loads = {"broken"}
    for name, says in (("broken", "failed to load"), ("other", "is unknown")):
        with pytest.raises(RequestError, match=says):
            plane.find(name)
