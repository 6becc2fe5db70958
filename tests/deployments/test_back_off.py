import time
from types import SimpleNamespace

import pytest

from deployments.manager.pool import Pool
from serve_app.config.serve_options import ServeOptions


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr("deployments.manager.pool.time", SimpleNamespace(time=lambda: clock.now))
    return clock


def die(run, clock, replicas=1, served_s=1):
    started, clock.now = clock.now + 1, clock.now + 2 + served_s
    for _ in range(replicas):
        run.note_death(started, served_s)
    return run.pause_s


@pytest.mark.parametrize("replicas", [1, 10])
def test_a_crash_loop_backs_off_until_a_replica_lasts(clock, replicas):
    run = Pool("m", {}, ServeOptions())
    assert [die(run, clock, replicas) for _ in range(9)] == [0, 0, 1, 2, 4, 8, 16, 30, 30]
    assert die(run, clock, served_s=40) == 0


def test_a_crash_loop_is_forgotten(clock):
    run = Pool("m", {}, ServeOptions())
    assert [die(run, clock) for _ in range(4)][-1] == 2
    clock.now += 100
    assert run.pause_s == 0 == die(run, clock)
