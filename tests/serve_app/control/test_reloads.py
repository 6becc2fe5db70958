"""From one load of a model to the next."""

import json
import shutil
import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.config.settings import Settings
from serve_app.control.controller import Controller
from tests.support import pipelines
from tests.support.client import background, until
from tests.support.local import run
from tests.support.pipelines import add, ensemble, step, stream
from tests.support.repository import Repository, io, tensor
from tests.support.traffic import Traffic

X = {"X": np.int32([1])}
ALL = {"model_control_mode": "explicit", "load_model": "*"}
POLL = {"model_control_mode": "poll", "repository_poll_secs": 1}


def y(client, model):
    return background(client.infer, model, X).exception() or client.infer(model, X)["Y"].item()


def test_a_reload_under_traffic_fails_no_request(repo, serve):
    repo.constant("m", 0)
    client = serve(**ALL)
    with Traffic(client, "m") as traffic:
        for value in range(1, 5):
            repo.constant("m", value, versions=[1 + value // 2])
            client.load("m")
            traffic.go_on()
    assert traffic.seen == set(range(5))
    until(lambda: len(client.server.host.runners) == 1)


def pipeline(repo, name, value):
    """Two steps, joined by a tensor of that name."""
    slow = f"(time.sleep(0.01), reply({name}=np.int32([{value}])))[1]"
    repo.each("first", tensor("input", "X") + tensor("output", name), slow)
    repo.each("second", tensor("input", name) + tensor("output", "Y"), f"reply(Y=get(r, {name!r}))")
    ensemble(repo, "e", io(), step("first", "X", {name: "t"}), step("second", {name: "t"}, "Y"))


def test_an_ensemble_changes_at_once_with_its_steps(repo, serve):
    pipeline(repo, "OLD", 1)
    client = serve(**ALL)
    with Traffic(client, "e") as traffic:
        pipeline(repo, "NEW", 2)
        client.load("e")
        pipeline(repo, "NEWER", 3)
        repo.python("second", None, "1 / 0")
        with pytest.raises(InferenceServerException, match="failed to load"):
            client.load("e")
        traffic.go_on()
    assert traffic.seen == {1, 2}
    until(lambda: len(client.server.host.runners) == 2)


@pytest.mark.parametrize("versions", [[1, 1], [2, 3]], ids=["same version", "new versions"])
def test_open_sequences_finish_on_what_they_began_on(repo, serve, versions):
    pipelines.total(repo)
    client = serve(**ALL)
    for id, version in enumerate(versions, 1):
        add(client, id, 10 * id, start=True)
        pipelines.total(repo, versions=[version])
        client.load("total")
    add(client, 3, 30, start=True)
    assert len(client.server.host.runners) == 3
    assert [add(client, id, 1)[0] for id in (1, 2, 3)] == [11, 21, 31]
    with pytest.raises(InferenceServerException, match="never started"):
        add(client, 4, 1)

    # Its end, its next start and the requests between them are all on their way together.
    flags = [{"sequence_end": n == 20, "sequence_start": n == 21} for n in range(40)]
    requests = [({"X": np.int32([[1]])}, {"sequence_id": 1, **each}) for each in flags]
    assert stream(client, "total", requests) == [*range(12, 33), *range(1, 20)]
    until(lambda: len(client.server.host.runners) == 2)
    assert add(client, 2, 1, end=True)[0] == 22
    until(lambda: len(client.server.host.runners) == 1)
    assert add(client, 3, 1)[0] == 32


def test_new_settings_keep_what_clients_did(repo, serve, tmp_path):
    other = Repository(tmp_path / "other")
    for name in ("kept", "dropped", "added", "overridden", "named_now"):
        repo.constant(name, 1)
    other.constant("elsewhere", 1)
    at_start = ["kept", "dropped", "overridden"]
    settings = {"model_control_mode": "explicit", "load_model": [*at_start, "elsewhere"]}
    client = serve(model_repository=[repo.path, other.path], **settings)
    client.unload("dropped")
    client.load("added")
    client.load("overridden", config=json.dumps(client.call("/v2/models/overridden/config")[1]))
    host, before = client.server.host, client.server.loaded
    settings["load_model"] = [*at_start, "named_now"]

    async def update():
        given = Settings(model_repository=repo.path, log_verbose=1, **settings)
        await Controller(given, host, host._catalog).start_up()

    run(update())
    after = client.server.loaded
    assert {name for name, _ in after} == {"kept", "added", "overridden", "named_now"}
    assert all(after[key] is before[key] for key in after if key[0] != "named_now")


def test_polling_follows_the_files(repo, serve, caplog):
    for name in ("changed", "removed", "broken", "same"):
        repo.constant(name, 1)
    client = serve(**POLL)
    same = client.server.loaded["same", 1]
    with Traffic(client, "changed", 1), Traffic(client, "broken", 1):
        repo.constant("changed", 2, versions=[2])
        repo.constant("added", 3)
        repo.python("broken", None, "1 / 0")
        repo.add("same", None, {"1/__pycache__/model.pyc": ""})
        shutil.rmtree(repo.path / "removed")
        until(lambda: [y(client, name) for name in ("changed", "added")] == [2, 3])
        until(lambda: "not loaded" in str(y(client, "removed")))
        until(lambda: "broken failed to load" in caplog.text)
        assert client.is_ready()

        moved = repo.path.rename(repo.path.with_name("away"))
        until(lambda: "does not exist; the models stay as they are" in caplog.text)
        time.sleep(1.2)
        moved.rename(repo.path)
        repo.constant("broken", 4)
        until(lambda: y(client, "broken") == 4)
    assert client.server.loaded["same", 1] is same


def test_polling_waits_for_a_copy_to_end(repo, serve):
    client = serve(**POLL)
    folder = repo.each("m", io(), "reply(Y=np.int32([self.size]))")
    with (folder / "1/model.py").open("a") as code:
        code.write("    size = os.path.getsize(os.path.dirname(__file__) + '/weights')\n")
    with (folder / "1/weights").open("wb", buffering=0) as weights:
        for _ in range(35):
            weights.write(b".")
            time.sleep(0.1)
            assert client.index("m") == [""]
    until(lambda: client.index("m") == ["1 READY"])
    assert y(client, "m") == 35
