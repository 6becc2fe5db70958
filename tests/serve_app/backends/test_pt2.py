import io as streams

import numpy as np
import pytest
import torch

from serve_app.core.errors import LoadError
from tests.serve_app.backends.formats import add
from tests.support.repository import io, tensor


class Nested(torch.nn.Module):
    def forward(self, a, more, times, *, last):
        return {"z": a - more["b"], "pair": (a * times, last + 1)}


@pytest.fixture(scope="module")
def nested():
    a, b, last = (torch.ones(shape, dtype=torch.int32) for shape in ([1], [1], []))
    file = streams.BytesIO()
    torch.export.save(torch.export.export(Nested(), (a, {"b": b}, 3), {"last": last}), file)
    return {"1/model.pt2": file.getvalue()}


def sides(inputs, outputs):
    return "".join([*(tensor("input", n) for n in inputs), *(tensor("output", n) for n in outputs)])


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (
            {"KWARGS[last]": 5, "ARGS[0]": 7, "ARGS[1][b]": 2},
            {"RESULT[pair][1]": 6, "RESULT[z]": 5},
        ),
        ({"INPUT__1": 2, "ARGS[0]": 7, "INPUT__2": 5}, {"OUTPUT__1": 21, "RESULT[z]": 5}),
        ({"last": 5, "b": 2, "a": 7}, {"z": 5}),
        ({"p": 7, "q": 2, "r": 5}, {"s": 5, "t": 21}),
    ],
    ids=["paths", "ordinals", "names", "order"],
)
def test_naming_conventions(repo, serve, nested, inputs, outputs):
    repo.add("m", sides(inputs, outputs), nested)
    got = serve().infer("m", {name: np.int32([value]) for name, value in inputs.items()})
    assert {name: array.item() for name, array in got.items()} == outputs


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (sides("ab", "z"), r"inputs \['a', 'b'\] do not match the model's, \['ARGS\[0\]'"),
        (sides(["b", "typo", "last"], "z"), "do not match"),
        (sides("pqr", ["RESULT[typo]"]), "do not match"),
        (sides("pqr", ["OUTPUT__3"]), "do not match"),
        (sides("pq", "z") + tensor("input", "r", "FP32"), "'r' is FP32, but INT32"),
        (sides("pq", "z") + tensor("input", "r", "BYTES"), "neither strings"),
    ],
)
def test_a_config_that_contradicts_the_program(repo, serve, nested, config, says):
    repo.add("m", config, nested)
    with pytest.raises(LoadError, match=says):
        serve()


def test_a_batch_larger_than_the_export_allows(repo, serve):
    add(repo, "export", "max_batch_size: 9")
    with pytest.raises(LoadError, match="the export allows 8"):
        serve()


def test_compiled_code_never_gets_a_shape_that_it_was_not_built_for(repo, serve):
    add(repo, "aoti", 'platform: "torch_aoti"' + io("FP32", [-1, -1]))
    client = serve()
    for shape, says in (((2, 1), "1 was compiled for 3"), ((9, 3), "at most 8")):
        with pytest.raises(Exception, match=says):
            client.infer("m", {"X": np.ones(shape, np.float32)})
    assert client.infer("m", {"X": np.ones((1, 3), np.float32)})["Y"].shape == (1, 2)
    repo.add("m", io("FP32", [-1]))
    with pytest.raises(Exception, match="compiled for 2 dimensions"):
        serve().infer("m", {"X": np.ones(3, np.float32)})


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (io("FP16", [-1, 3]), "'X' is FP16, but FP32"),
        ("max_batch_size: 9" + io("FP32", [3]), "the package allows 8"),
    ],
)
def test_a_config_that_contradicts_the_package(repo, serve, config, says):
    add(repo, "aoti", config)
    with pytest.raises(LoadError, match=says):
        serve()


def test_a_package_for_the_cpu_does_not_pass_for_a_gpu_model(repo, serve, monkeypatch):
    add(repo, "aoti", io("FP32", [-1, -1]))
    monkeypatch.setattr("serve_app.backends.pytorch.backend.require_cuda", lambda: None)
    with pytest.raises(LoadError, match=r"compiled for cpu.*needs KIND_CPU"):
        serve(kind="GPU")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_program_moves_to_a_gpu(repo, serve):
    run, x = add(repo, "export"), np.ones((2, 3), np.float32)
    assert np.allclose(serve(kind="GPU").infer("m", {"INPUT__0": x})["OUTPUT__0"], run(x)[0], 1e-2)
