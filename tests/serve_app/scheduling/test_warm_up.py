import numpy as np
import pytest
from onnx import TensorProto, helper

from serve_app.core.errors import LoadError
from tests.support import pipelines
from tests.support.pipelines import ensemble, step
from tests.support.repository import io
from tests.support.telemetry import statistics

SEEN = """
    seen = []
    def execute(self, requests):
        self.seen.append([repr(get(r).tolist()) for r in requests])
        return [reply(Y=text(self.seen[:-1])[None]) for r in requests]
"""


def given(data="zero_data: true", datatype="INT32", dims=1, name="X"):
    return f'inputs {{ key: "{name}" value {{ data_type: TYPE_{datatype} dims: {dims} {data} }} }}'


def sample(*inputs, more="batch_size: 1"):
    return f'\nmodel_warmup {{ name: "w" {more} {" ".join(inputs or [given()])} }}'


def test_zeros_random_values_and_files(repo, serve):
    config = "max_batch_size: 4" + io("FP32", [-1], "BYTES", [1])
    config += sample(given(datatype="FP32", dims=2), more="batch_size: 3 count: 2")
    config += sample(given('input_data_file: "x"', "FP32")) + sample(more="batch_size: 0").replace(
        "INT32", "FP32"
    )
    config += sample(given("random_data: true", "FP32"))
    repo.python("m", config, SEEN, files={"warmup/x": np.float32([7, 8]).tobytes()})
    client = serve()
    assert statistics(client, "m")["execution_count"] == 0
    *seen, (random,) = client.told("m", {"X": np.float32([[0]])})
    assert seen == [["[[0.0, 0.0]]"] * 3] * 2 + [["[[7.0]]"]]
    assert 0 < float(random.strip("[]")) < 1


def test_strings(repo, serve):
    config = "max_batch_size: 1" + io("BYTES") + sample(given('input_data_file: "x"', "STRING"))
    config += sample(given("random_data: true", "STRING"))
    repo.python("m", config, SEEN, files={"warmup/x": b"\2\0\0\0hi"})
    assert serve().told("m", {"X": np.array([[b""]], object)}) == [["[[b'hi']]"], ["[[b'']]"]]


def test_onnx_streams_and_sequences(repo, serve):
    spec = (TensorProto.INT32, [1])
    repo.onnx("graph", [helper.make_node("Abs", ["X"], ["Y"])], {"X": spec}, {"Y": spec}, sample())
    pipelines.counter(repo)
    with (repo.path / "count/config.pbtxt").open("a") as config:
        config.write(sample(given("random_data: true")))
    pipelines.total(repo, more=sample(given(), given(name="START")))
    assert pipelines.add(serve(), 1, 5, start=True)[0] == 5


def test_it_may_call_models_that_are_still_loading(repo, serve):
    repo.python(
        "slow", io(), "time.sleep(0.3)\ndef execute(self, rs): return [reply(Y=get(rs[0]))]"
    )
    ensemble(repo, "e", io(), step("slow", "X", "Y"))
    pipelines.relay(repo, "a_caller", "e", io() + sample())
    assert statistics(serve(), "slow")["execution_count"] == 1


@pytest.mark.parametrize(
    ("warm_up", "says"),
    [
        (sample(), "ZeroDivisionError"),
        (sample(given(datatype="FP32")), "datatype 'FP32'"),
        (sample(given(dims=-1)), "no -1"),
        (sample(given(name="Q")), "no input 'Q'"),
        (sample(" "), "lacks inputs"),
        (sample(given("")), "needs zero_data"),
        (sample(given('input_data_file: "absent"')), "warmup/absent"),
        (sample(given('input_data_file: "short"')), "1 bytes"),
        (sample(more="batch_size: 2"), "exceeds max_batch_size"),
    ],
)
def test_a_failure_fails_the_load(repo, serve, warm_up, says):
    repo.each("m", io() + warm_up, "1 / 0", files={"warmup/short": "x"})
    with pytest.raises(LoadError, match=f"config.pbtxt:4: the warm-up 'w' failed: .*{says}"):
        serve()
