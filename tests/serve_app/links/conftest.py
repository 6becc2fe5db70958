import pytest

from serve_app.links import channel
from tests.support.links import Network


@pytest.fixture(autouse=True)
def quick_pings(monkeypatch):
    monkeypatch.setattr(channel, "_PING_PERIOD_S", 0.01)


@pytest.fixture(params=["local", "tcp", "actor calls"])
def network(request):
    return Network(request.param)
