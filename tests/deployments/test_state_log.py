"""The manager's saved state, which takes only the changes."""

import asyncio

import pytest

from deployments import ray_compat
from deployments.discovery.state_store import StateStore
from deployments.manager import state
from deployments.manager.state import StateLog
from serve_app.core.model_id import ModelId


@pytest.fixture
def values(monkeypatch):
    values = {}

    def delete(prefix):
        for key in [key for key in values if key.startswith(prefix)]:
            del values[key]

    monkeypatch.setattr(ray_compat, "kv_get", values.get)
    monkeypatch.setattr(ray_compat, "kv_put", values.__setitem__)
    monkeypatch.setattr(ray_compat, "kv_delete_prefix", delete)
    return values


def save(log, **failures):
    for name, cause in failures.items():
        log.state.catalog.entry(ModelId(name)).failure = cause
    asyncio.run(log.save(log.state.catalog.take_changes().routes))


def restored():
    entries = StateLog(StateStore("s")).state.catalog.entries
    return {id.name: entry.failure for id, entry in entries.items()}


def test_a_change_is_small_and_a_successor_has_all_of_them(values, monkeypatch):
    monkeypatch.setattr(state, "_MOST_RECORDS", 5)
    log, expected = StateLog(StateStore("s")), {f"m{n}": "" for n in range(1000)}
    save(log, **expected)
    whole = sum(map(len, values.values()))
    save(log, m0="first")
    assert sum(map(len, values.values())) - whole < whole / 20
    for number in range(12):
        expected[f"m{number}"] = "changed"
        save(log, **{f"m{number}": "changed"})
        assert restored() == expected and len(values) <= 6


def test_a_write_that_failed_is_made_up_for(values, monkeypatch):
    log = StateLog(StateStore("s"))
    save(log, a="1")
    with monkeypatch.context() as patch:
        patch.setattr(ray_compat, "kv_put", lambda key, value: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            save(log, b="2")
    save(log, c="3")
    assert restored() == {"a": "1", "b": "2", "c": "3"}
