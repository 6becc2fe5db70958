import contextlib
import subprocess
import sys
import time

import numpy as np
import pytest

from serve_app.core.errors import LoadError
from serve_app.scheduling.rate_limiter import _Resource
from tests.support.client import Gate, background, until
from tests.support.repository import io

ON = {"rate_limit": "EXECUTION_COUNT"}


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


def test_waiting_is_no_execution_and_a_caller_lends_what_it_holds(repo, serve, tmp_path):
    repo.gated("long", needs(8))
    repo.constant("quick", 1, needs(8), files={"serve.yaml": "execution_timeout_s: 0.5"})
    call = "pb.InferenceRequest(model_name='quick', inputs=r.inputs()).exec()"
    repo.each("outer", io() + needs(8), call)
    client, gate = serve(**ON), Gate(tmp_path / "gate")
    gate.enter(client, "long")
    answers = [background(client.infer, name, {"X": np.int32([0])}) for name in ("quick", "outer")]
    time.sleep(0.8)
    gate.open()
    assert [answer.result(30)["Y"] for answer in answers] == [1, 1]


def test_a_process_that_dies_gives_back_what_it_held(tmp_path):
    code = f"""if True:
        import contextlib, pathlib, time
        from serve_app.scheduling.rate_limiter import _Resource
        held = contextlib.ExitStack()
        _Resource(pathlib.Path("{tmp_path}"), "a", 1, 1)._take(0, (), held)
        print(flush=True)
        time.sleep(600)
    """
    resource = _Resource(tmp_path, "b", 1, 1)
    with contextlib.ExitStack() as held:
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            was_free = resource._take(1, (), held)
            holder.kill()
        assert not was_free and resource._take(1, (), held)
