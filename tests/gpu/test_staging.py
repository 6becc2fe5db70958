"""The setting gpu_staging, through ONNX Runtime. On the fake driver, that computes on the CPU."""

import threading

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from serve_app.backends.onnx import backend, binding
from serve_app.backends.staging import StagedBatches
from serve_app.config.model_config import ConfigFile
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.messages import Request
from tests.gpu.test_device_tensors import GPU_INPUTS, WHERE
from tests.support.client import background, until
from tests.support.gpu import IS_FAKE
from tests.support.pipelines import ensemble, step
from tests.support.repository import io

BATCHED = "max_batch_size: 8" + io("FP32", [-1])


@pytest.fixture
def staged(repo, serve, monkeypatch):
    if IS_FAKE:
        monkeypatch.setattr(binding, "DEVICE", "cpu")
        monkeypatch.setattr(backend, "wanted_providers", lambda context: {})
    elif "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    spec = (TensorProto.FLOAT, ["n", "m"])
    config = BATCHED + "dynamic_batching { max_queue_delay_microseconds: 5000 }"
    repo.onnx("neg", [helper.make_node("Neg", ["X"], ["Y"])], {"X": spec}, {"Y": spec}, config)
    return lambda **settings: serve(kind="GPU", gpu_staging=True, **settings)


@pytest.mark.parametrize("defaults", [{}, {"pool": "main"}])
def test_each_request_of_many_batches_gets_its_own_rows(staged, defaults):
    client, chance = staged(model_defaults=defaults), np.random.default_rng(0)
    sent = [chance.random((1 + n % 3, 1 + 500 * (n // 20)), np.float32) for n in range(100)]
    answers = [background(client.infer, "neg", {"X": x}) for x in sent]
    assert all(np.array_equal(y.result()["Y"], -x) for x, y in zip(sent, answers, strict=True))


def test_a_tensor_stays_on_the_gpu_between_steps(repo, staged):
    config = "max_batch_size: 8" + io("FP32", [-1], "BYTES", [1])
    repo.each("last", config + GPU_INPUTS, WHERE.replace("]))", "])[None])"))
    steps = [step("neg", "X", "a"), step("neg", "a", "b"), step("last", "b", "Y")]
    ensemble(repo, "e", config, *steps)
    ensemble(repo, "twice", BATCHED, steps[0], step("neg", "a", "Y"))
    client, x = staged(), {"X": np.float32([[1, 2]])}
    assert client.told("e", x) == [False, [[1, 2]]]
    assert client.infer("twice", x)["Y"].tolist() == [[1, 2]]
    assert len(client.server.loaded["neg", 1].scheduler._idle) == 2


def test_a_batch_may_mix_the_host_and_the_gpu():
    run = lambda inputs, names, stream: [inputs["X"].copy()]  # noqa: E731
    batches = StagedBatches(ConfigFile("", BATCHED).parse(), run, 1)
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6]])
    requests = [Request({"X": a}, ("Y",), keep_on_gpu=True)]
    requests.append(Request({"X": DeviceTensor.from_host(b, 0)}, ("Y",)))
    first, second = (response.outputs["Y"] for response in batches.execute(requests))
    assert first.to_host().tolist() == a.tolist() and second.tolist() == b.tolist()


def test_the_next_batch_is_copied_while_one_runs_but_does_not_run():
    ran, may_end = [], threading.Event()

    def run(inputs, names, stream):
        ran.append(inputs["X"].to_host().item())
        may_end.wait()
        return [inputs["X"].copy()]

    batches = StagedBatches(ConfigFile("", BATCHED).parse(), run, 1)
    stackers = [batches._idle.get(), batches._idle.get()]
    for stacker in stackers:
        batches._idle.put(stacker)
    try:
        answers = [background(batches.execute, [Request({"X": np.float32([[1]])}, ("Y",))])]
        until(lambda: ran, 10)
        answers.append(background(batches.execute, [Request({"X": np.float32([[2]])}, ("Y",))]))
        buffers = stackers[1]._on_gpu._by_name
        on_gpu = lambda: DeviceTensor(np.dtype("f"), (), 0, buffers["X"].address, None)  # noqa: E731
        until(lambda: buffers and on_gpu().to_host() == 2, 10)
        assert ran == [1]
    finally:
        may_end.set()
    assert [answer.result()[0].outputs["Y"].item() for answer in answers] == [1, 2]
