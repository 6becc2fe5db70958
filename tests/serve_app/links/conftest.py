import tempfile

import pytest

from serve_app.links import channel
from tests.support.links import Network


@pytest.fixture(params=["socket", "actor calls"])
def network(request, monkeypatch):
    monkeypatch.setattr(channel, "_PING_PERIOD_S", 0.01)
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket.
        yield Network(f"{folder}/socket" if request.param == "socket" else None)
