"""AMD Inference Server's own client, amdinfer, against a repository of theirs."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.amd import add_double
from tests.support.client import PROTOCOLS, given
from tests.support.repository import ROOT, io

needs_client = pytest.mark.skipif(
    not shutil.which("amd-python"), reason="amd-python, a Python with amdinfer, is not on PATH"
)
SIX, TWICE = [0, 1, 2, 3, 4, 5.5], [["y", "FP32", [2, 3], [0, 2, 4, 6, 8, 11]]]
VALUES = {
    "BOOL": [1, 0],
    "FP16": [0.5, -65504],
    "FP32": [2**-20, -1.5],
    "FP64": [0.1, 1e300],
    **{
        name.upper(): [int(np.iinfo(name).min), int(np.iinfo(name).max)]
        for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    },
}


def check(client, protocol, home, *steps):
    """Each step is a call, and then its result or a part of its refusal."""
    port = getattr(client, f"{protocol}_port")
    done = subprocess.run(
        ["amd-python", "-I", ROOT / "tests/support/amd_client.py", protocol, str(port)],
        input=json.dumps([step[:-1] for step in steps]),
        env={"PATH": os.environ["PATH"], "HOME": str(home)},  # It keeps a log there.
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    for step, result in zip(steps, json.loads(done.stdout.splitlines()[-1]), strict=True):
        refused = isinstance(result, str) and result.startswith("refused")
        assert str(step[-1]) in result if refused else result == step[-1], (step, result)


@needs_client
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_real_client(repo, serve, protocol, tmp_path):
    add_double(repo)
    repo.echo()
    seen = "json.loads(r.parameters()) | {'X': get(r).item().decode()}"
    repo.each("told", io("BYTES"), f"reply(Y=text(sorted(({seen}).items())))")
    client = serve(grpc_typed_replies=True, model_control_mode="explicit", load_model=["echo"])
    parameters = {"a": True, "b": -3, "c": 0.25, "d": "text"}
    told = json.dumps(sorted((parameters | {"X": "héllo"}).items()))
    check(
        client,
        protocol,
        tmp_path,
        ("serverLive", True),
        ("serverReady", True),
        ("serverMetadata", client.call("/v2")[1]["name"]),
        ("hasHardware", "DPUCADF8H", 1, False),
        ("modelList", ["echo"]),
        ("modelReady", "double", False),
        ("modelLoad", "double", {"model": "elsewhere.onnx"}, "no path sent over the network"),
        ("modelLoad", "double", {}, "1", "loads and unloads whole"),
        ("modelLoad", "absent", "is in no repository"),
        ("modelLoad", "double", {"batch": 4}, None),
        ("modelLoad", "told", None),
        ("modelReady", "double", True),
        ("modelList", ["double", "echo", "told"]),
        ("modelMetadata", "double", ["double", "onnxruntime_onnx", "x", "FP32", [2, 3]]),
        ("modelInfer", "double", [["x", "FP32", [2, 3], SIX]], TWICE),
        ("modelInfer", "double", [["input0", "FP32", [6], SIX]], TWICE),
        ("modelInfer", "double", [["x", "FP32", [5], SIX]], "has shape [5]"),
        *(
            ("modelInfer", "echo", [[name, name, [1, 2], x]], [[f"out_{name}", name, [1, 2], x]])
            for name, x in VALUES.items()
        ),
        (
            "modelInfer",
            "told",
            [["X", "BYTES", [6], "héllo"]],
            parameters,
            [["Y", "BYTES", [len(told)], told]],
        ),
        ("workerLoad", "migraphx", {"model": "elsewhere.onnx"}, "Manta has no workers"),
        ("workerUnload", "migraphx", "Manta has no workers"),
        ("modelUnload", "double", None),
        ("modelList", ["echo", "told"]),
    )


@needs_client
def test_its_methods_are_behind_their_locks(repo, serve, tmp_path):
    repo.constant("m", 1)
    client = serve(grpc_restricted_protocol=["model-repository:key=secret"])
    calls = [
        ["modelList"],
        *([x + y, "m"] for x in ("model", "worker") for y in ("Load", "Unload")),
    ]
    check(client, "grpc", tmp_path, *((*call, "restricted") for call in calls))


def test_other_clients_are_held_to_names_and_shapes(repo, serve):
    add_double(repo)
    client = serve(grpc_typed_replies=True)
    assert client.post("double", given("input0", "FP32", [2, 3], SIX))[0] == 400
    assert client.post("double", given("x", "FP32", [6], SIX))[0] == 400
    assert client.call("/v2/models") == (200, {"models": ["double"]})
    assert client.call("/v2/workers/echo/load", {})[0] == 501
