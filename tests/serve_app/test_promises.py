"""The promises, with no Ray."""

import threading

import pytest

from tests.support import promises
from tests.support.client import background, until
from tests.support.local import LocalServer
from tests.support.promises import WAYS, ask, bearer
from tests.support.repository import Repository


class TestWithoutRay(promises.Promises):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("promises")
        promises.write_models(repo := Repository(folder / "models"))
        (folder / "keys").write_text(promises.KEYS)
        server = LocalServer(repo, api_keys=folder / "keys", **promises.SETTINGS)
        server.client.repo = repo
        yield server.client
        server.stop()

    def test_a_reload_fails_no_request(self, client, model):
        stop, answers = threading.Event(), []

        def keep_asking(way):
            while not stop.is_set():
                answers.append(ask(client, way, model, f"echo {len(answers)}"))

        asking = [background(keep_asking, way) for way in WAYS]
        try:
            until(lambda: answers)
            name = model.replace("ensemble", "plain")
            with (client.repo.path / name / "1/model.py").open("a") as code:
                code.write("\n")
            client.load(name, headers=bearer("root"))
            count = len(answers)
            until(lambda: len(answers) > count + 10)
        finally:
            stop.set()
        assert [each.exception(60) for each in asking] == [None] * len(WAYS)
