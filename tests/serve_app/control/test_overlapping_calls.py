"""Loads and unloads that overlap in time."""

import asyncio
import json
import random
import time

import numpy as np
import pytest

from serve_app.repository.load_override import read_override
from tests.support.client import background, until
from tests.support.local import LOOP, run
from tests.support.pipelines import ensemble, step
from tests.support.repository import io

EXPLICIT = {"model_control_mode": "explicit"}
TENSORS = {
    side: [{"name": name, "data_type": "TYPE_INT32", "dims": [1]}]
    for side, name in (("input", "X"), ("output", "Y"))
}


def config(size, **more):
    given = {"backend": "python", "max_batch_size": size, **TENSORS, **more}
    return read_override({"config": json.dumps(given)})


def at_once(*calls):
    async def gathered():
        return await asyncio.gather(*calls, return_exceptions=True)

    return run(gathered())


def serving(client):
    return {
        route.id.name: route.config.max_batch_size for route in client.server.host.routes.routes
    }


def test_the_last_call_wins(repo, serve):
    repo.constant("m", 1)
    client, chance = serve(**EXPLICIT), random.Random(0)
    control = client.server.host.controller
    read = control._read
    control._read = lambda *given: time.sleep(random.random() / 100) or read(*given)

    async def call(index, size, gap_s):
        await asyncio.sleep(index * gap_s)
        await (control.load("m", config(size)) if size else control.unload("m", False))

    for _ in range(40):
        sizes, gap_s = chance.choices([0, 0, 1, 2, 3], k=4), chance.choice([0, 0.004])
        answers = at_once(*(call(index, size, gap_s) for index, size in enumerate(sizes)))
        assert answers[-1] is None
        assert serving(client) == ({"m": sizes[-1]} if sizes[-1] else {})
        assert not any("LOADING" in row.split() for row in client.index("m"))
    until(lambda: len(client.server.host.runners) == len(serving(client)))


@pytest.mark.parametrize(
    ("calls", "left"),
    [
        ("+e -e", "s t"),
        ("+e *e", ""),
        ("+e -s", "t"),
        ("+e *e +e", "e s t"),
        ("+s +e *e", "s"),
        ("+other +e *e", "other s"),
        ("+e *e +other", "other s"),
        ("+e -s +s", "e s t"),
    ],
)
def test_calls_on_ensembles_end_as_if_made_one_by_one(repo, serve, calls, left):
    """+ loads, - unloads, and * unloads with dependents."""
    for name in "st":
        repo.constant(name, 1)
    ensemble(repo, "e", io(), step("s", "X", "a"), step("t", "a", "Y"))
    ensemble(repo, "other", io(), step("s", "X", "Y"))
    client = serve(**EXPLICIT)
    control = client.server.host.controller
    at_once(
        *(
            control.load(it[1:], None) if it[0] == "+" else control.unload(it[1:], it[0] == "*")
            for it in calls.split()
        )
    )
    assert sorted(serving(client)) == left.split()


@pytest.mark.parametrize("last_fails", [False, True])
def test_loads_that_wait_are_coalesced(repo, serve, tmp_path, last_fails):
    body = f"""
        def initialize(self, args):
            size = json.loads(args["model_config"])["max_batch_size"]
            open("{tmp_path}/loads", "a").write(str(size))
            wait_for("{tmp_path}/go")
            assert size != 9
        execute = 1
    """
    repo.python("m", io(), body)
    client = serve(**EXPLICIT)
    control = client.server.host.controller

    def load(override):
        return asyncio.run_coroutine_threadsafe(control.load("m", override), LOOP)

    running = load(config(8))
    until((tmp_path / "loads").exists)
    invalid = load(config(1, name="other"))
    waiting = [(size, load(config(size))) for size in [1, 2, 3, 4, 5] * 6]
    failing = [load(config(9))] if last_fails else []
    until(lambda: len(control._order._waiters) == 31 + last_fails)
    (tmp_path / "go").touch()

    assert running.exception() is None and "differs" in str(invalid.exception())
    assert all("AssertionError" in str(call.exception()) for call in failing)
    for size, call in waiting:
        assert call.exception() is None if size == 5 else "superseded" in str(call.exception())
    assert (tmp_path / "loads").read_text() == ("895" if last_fails else "85")
    assert serving(client) == {"m": 5}


def test_a_replaced_ensemble_holds_up_only_its_own_steps(repo, serve, tmp_path):
    repo.gated()
    repo.each("later", "max_batch_size: 8" + io(dims=[3]))
    repo.constant("unrelated", 1)
    ensemble(repo, "inner", "max_batch_size: 8" + io(dims=[3]), step("later", "X", "Y"))
    tensors = "max_batch_size: 8" + io("BYTES", out="INT32", out_dims=[3])
    ensemble(repo, "e", tensors, step("gated", "X", "a"), step("inner", "a", "Y"))
    client = serve(**EXPLICIT, load_model="*")
    held = background(client.infer, "e", {"X": np.array([[bytes(tmp_path / "gate")]], object)})
    until((tmp_path / "gate.started").exists)
    for name in ("e", "later", "unrelated"):
        client.unload(name)
    try:
        until(lambda: client.index("unrelated") == ["1 UNAVAILABLE unloaded"])
        assert client.index("later") == ["1 UNLOADING"]
    finally:
        (tmp_path / "gate").touch()
    assert held.result()["Y"].shape == (1, 3)
    until(lambda: client.index("later") == ["1 UNAVAILABLE unloaded"])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_unload_does_not_pass_a_load_that_is_being_parsed(repo, serve, monkeypatch, protocol):
    repo.constant("m", 1)
    client, parsing = serve(**EXPLICIT), []
    slowly = "serve_app.protocol.repository.http_override"
    monkeypatch.setattr(slowly, lambda body: parsing.append(body) or time.sleep(0.3))
    loading = background(client.load, "m", "http")
    until(lambda: parsing)
    client.unload("m", protocol)
    loading.exception()
    assert not serving(client)
