import contextlib
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from serve_app.core.runtime_folder import runtime_folder
from serve_app.scheduling.rate_limiter import _Resource
from tests.support.client import Gate, background, until
from tests.support.repository import io

ON = {"rate_limit": "EXECUTION_COUNT"}
ZERO = {"X": np.int32([0])}


def needs(count, name="memory", more=""):
    resources = f'resources {{ name: "{name}" count: {count} {more} }}'
    return f"instance_group {{ kind: KIND_CPU rate_limiter {{ {resources} }} }}"


@pytest.mark.parametrize(
    ("other", "settings", "take_turns"),
    [
        (needs(2), ON, True),
        (needs(2), ON | {"rate_limit_resource": ["memory:5"]}, False),
        (needs(2), ON | {"rate_limit_resource": ["memory:5", "memory:4:0"]}, True),
        (needs(2, "other"), ON, False),
        ("", ON, False),
        (needs(2), {}, False),
    ],
)
def test_models_that_do_not_fit_together_take_turns(
    repo, serve, tmp_path, other, settings, take_turns
):
    repo.gated("a", needs(3))
    repo.gated("b", other)
    client, first, second = serve(**settings), Gate(tmp_path / "a"), Gate(tmp_path / "b")
    answers = [first.enter(client, "a"), background(client.infer, "b", second.input)]
    if take_turns:
        time.sleep(0.3)
        assert not second.reached and client.is_ready()
        first.open()
    until(lambda: second.reached, 30)
    first.open()
    second.open()
    assert all(answer.result() for answer in answers)


def test_a_model_that_could_never_run(repo, serve):
    repo.gated("a", needs(3, more="global: true"))
    with pytest.raises(LoadError, match="needs 3 of 'memory', but rate_limit_resource has 2"):
        serve(rate_limit_resource="memory:2", **ON)


def test_a_resource_that_no_model_needs_is_named(repo, serve, caplog):
    repo.constant("a", 1, needs(1))
    serve(rate_limit_resource=["memory:2", "memroy:2"], **ON)
    assert caplog.text.count("rate_limit_resource names") == 1
    assert "'memroy', which none of these models needs; did you mean 'memory'?" in caplog.text


def test_waiting_is_no_execution(repo, serve, tmp_path):
    repo.gated("long", needs(8))
    repo.constant("quick", 1, needs(8), files={"serve.yaml": "execution_timeout_s: 0.5"})
    client, gate = serve(**ON), Gate(tmp_path / "gate")
    gate.enter(client, "long")
    answer = background(client.infer, "quick", ZERO)
    time.sleep(0.8)
    gate.open()
    assert answer.result(30)["Y"] == 1


def caller(repo, name, callee, more="", gate=None):
    """It calls `callee`, once it has passed the gate."""
    waits = f"open('{gate.path}.started', 'w').close(); wait_for('{gate.path}')" if gate else ""
    body = f"""
        def execute(self, requests):
            {waits}
            (r,) = requests
            return [pb.InferenceRequest(model_name={callee!r}, inputs=r.inputs()).exec()]
    """
    repo.python(name, io() + more, body)


@pytest.mark.parametrize("called", ["quick", "middle"])
def test_a_caller_lends_to_a_strangers_batch_that_holds_up_its_call(repo, serve, tmp_path, called):
    gate = Gate(tmp_path / "gate")
    repo.constant("quick", 1, needs(8))
    caller(repo, "middle", "quick")
    caller(repo, "outer", called, needs(8), gate)
    client = serve(**ON)
    first = background(client.infer, "outer", ZERO)
    until(lambda: gate.reached)
    stranger = background(client.infer, called, ZERO)
    until(lambda: not client.server.loaded["quick", 1].scheduler.has_idle_instance)
    assert not stranger.done()
    gate.open()
    assert first.result(60)["Y"] == stranger.result(60)["Y"] == 1


def test_two_callers_that_each_hold_what_the_others_call_needs(repo, serve, tmp_path):
    gates = {name: Gate(tmp_path / name) for name in "ab"}
    for own, other in ("ab", "ba"):
        repo.constant(f"needs_{own}", 1, needs(1, own))
        caller(repo, own, f"needs_{other}", needs(1, own), gates[own])
    client = serve(**ON)
    answers = [background(client.infer, name, ZERO) for name in gates]
    until(lambda: all(gate.reached for gate in gates.values()))
    for gate in gates.values():
        gate.open()
    assert [answer.result(60)["Y"] for answer in answers] == [1, 1]


def test_a_folder_that_is_cleaned_away_or_cannot_be_used(repo, serve):
    repo.constant("a", 1, needs(1))
    client = serve(**ON)
    folder = runtime_folder() / f"resources-{client.http_port}-{client.grpc_port}"
    shutil.rmtree(folder)
    folder.touch()
    with pytest.raises(InferenceServerException, match="the rate limiter failed"):
        client.infer("a", ZERO)
    folder.unlink()
    assert client.infer("a", ZERO)["Y"] == 1


def test_a_process_that_dies_gives_back_what_it_held(tmp_path):
    code = f"""if True:
        import contextlib, pathlib, time
        from serve_app.scheduling.rate_limiter import _Resource
        held = contextlib.ExitStack()
        _Resource(pathlib.Path("{tmp_path}"), "a", 1, 1).take(0, held)
        print(flush=True)
        time.sleep(600)
    """
    resource = _Resource(tmp_path, "b", 1, 1)
    with contextlib.ExitStack() as held:
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            blockers = resource.take(1, held)
            holder.kill()
        assert blockers == [("holds", 1, "a")] and resource.take(1, held) == []
