"""Models for the tests of pools."""

import json

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from tests.support.repository import io
from tests.support.telemetry import scrape

MB = 2**20
ONE = {"X": np.int32([1])}
EVERY_MODEL = {"pool": "main", "pool_python": True}
ON_DEMAND = EVERY_MODEL | {"load": "on_demand"}
_ONE_INT = io()


def adder(repo, name, amount, config=_ONE_INT):
    """An ONNX model whose Y is X plus that amount."""
    nodes = [
        make_node("Constant", [], ["n"], value=numpy_helper.from_array(np.int32([amount]))),
        make_node("Add", ["X", "n"], ["Y"]),
    ]
    side = (TensorProto.INT32, [1])
    return repo.onnx(name, nodes, {"X": side}, {"Y": side}, config)


def heavy(repo, name, megabytes, more="", **options):
    """Takes that much memory, held in a cycle. Y is the process's id. Its loads are in `events`."""
    body = f"""
        def note(self, what):
            with open({str(repo.path.parent / "events")!r}, "a") as log:
                log.write(json.dumps([{name!r}, what, os.getpid()]) + "\\n")
        def initialize(self, args):
            if os.path.exists(hold := {str(repo.path.parent / f"{name}.hold")!r}):
                wait_for(hold + ".open")
            type(self).weights = np.ones({megabytes} * 2**20, np.uint8)
            self.note("load")
        def execute(self, requests):
            return [reply(Y=np.int32([os.getpid()])) for r in requests]
        def finalize(self):
            self.note("unload")
    """
    repo.python(name, io() + more, body, **options)


def hold_loads(repo, name):
    """A `heavy` model's loads wait until the function that this gives is called."""
    (repo.path.parent / f"{name}.hold").touch()
    return (repo.path.parent / f"{name}.hold.open").touch


def events(repo, what):
    """The names of the `heavy` models that did this, in order."""
    log = repo.path.parent / "events"
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return [name for name, event, _ in lines if event == what]


def pool_metrics(client, *names, pool="main"):
    total = scrape(client)
    return [total(f"manta_pool_{name}", pool=pool) for name in names]
