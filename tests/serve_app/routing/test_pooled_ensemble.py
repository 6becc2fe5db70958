from types import SimpleNamespace

import pytest

from serve_app.core.messages import Request, Response
from serve_app.routing import pooled_ensemble


class Held(list):
    def submit(self, request, respond):
        self.append((request, respond))

    def answer_all(self):
        while self:
            self.pop(0)[1](Response())


@pytest.fixture
def pool(monkeypatch):
    pool = SimpleNamespace(now=100, whole=Held(), by_steps=Held())
    monkeypatch.setattr(pooled_ensemble, "monotonic", lambda: pool.now)
    ensemble = pooled_ensemble.PooledEnsemble(pool.whole, pool.by_steps)

    def send(count, **fields):
        for _ in range(count):
            ensemble.submit(Request({}, **fields), lambda response: None)
        return len(pool.whole), len(pool.by_steps)

    def answer(after_s):
        pool.now += after_s
        pool.whole.answer_all()
        pool.by_steps.answer_all()

    pool.send, pool.answer = send, answer
    return pool


def test_requests_that_would_only_wait_go_step_by_step(pool):
    for _ in range(20):
        assert pool.send(1) == (1, 0)
        pool.answer(0.001)
    assert pool.send(8) == (1, 7)
    assert all(request.standby for request, _ in pool.by_steps)


def test_a_quick_pool_gets_a_crowd_whole_until_it_stalls(pool):
    for _ in range(3):
        sent = pool.send(64)
        pool.answer(0.02)
    assert sent == (64, 0)
    pool.send(1)
    pool.now += 1
    assert pool.send(5) == (1, 5)


def test_an_ensemble_inside_one_that_goes_step_by_step_does_too(pool):
    assert pool.send(1, standby=True) == (0, 1)
