"""Real runtimes on a real GPU, each against the CPU's answer."""

import numpy as np
import pytest
import triton_python_backend_utils as pb

from serve_app import Server
from serve_app.core.gpu import driver
from serve_app.telemetry.machine import own_gpu
from tests.gpu.test_device_tensors import GPU_INPUTS
from tests.support.client import background
from tests.support.gpu import real_only
from tests.support.pipelines import ensemble, step
from tests.support.repository import io

pytestmark = [real_only, pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|ONNX).*")]
CONFIG = "max_batch_size: 8" + io("FP32", [16])
BATCHING = "dynamic_batching { max_queue_delay_microseconds: 5000 }"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use CUDA")
    return torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64"])
@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_with_pytorch(torch, dtype, as_capsule):
    original = torch.arange(6, device="cuda").reshape(2, 3).to(getattr(torch, dtype))
    given = torch.utils.dlpack.to_dlpack(original) if as_capsule else original
    tensor = pb.Tensor.from_dlpack("T", given)
    assert not tensor.is_cpu()
    for back in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.to_dlpack())):
        assert back.data_ptr() == original.data_ptr() and torch.equal(back, original)
    assert pb.Tensor.from_dlpack("T", original.T).as_numpy().tolist() == original.T.tolist()


def test_dlpack_with_cupy():
    cupy = pytest.importorskip("cupy")
    original = cupy.arange(6, dtype="float32")
    tensor = pb.Tensor.from_dlpack("T", original)
    assert cupy.from_dlpack(tensor).data.ptr == original.data.ptr
    assert tensor.as_numpy().tolist() == list(range(6))


def test_an_output_that_another_stream_is_still_writing(repo, serve, torch):
    body = """
        def execute(self, requests):
            import torch
            with torch.cuda.stream(torch.cuda.Stream()):
                y = torch.zeros(1, dtype=torch.int32, device="cuda")
                output = pb.Tensor.from_dlpack("Y", y)
                torch.cuda._sleep(200_000_000)
                y += 7
            return [pb.InferenceResponse([output])]
    """
    repo.python("m", io(), body)
    assert serve().infer("m", {"X": np.int32([1])})["Y"] == 7


def save(torch, repo, format):
    """A small network, as the model `net`. Gives its answer on the CPU."""
    net = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()).eval()
    folder, example = repo.add("net", CONFIG + BATCHING) / "1", (torch.zeros(2, 16),)
    folder.mkdir()
    if format == "torchscript":
        torch.jit.trace(net, example).save(folder / "model.pt")
    elif format == "pt2":
        shapes = ({0: torch.export.Dim("n", max=8)},)
        torch.export.save(
            torch.export.export(net, example, dynamic_shapes=shapes), folder / "model.pt2"
        )
    else:
        runtime = pytest.importorskip("onnxruntime")
        if "CUDAExecutionProvider" not in runtime.get_available_providers():
            pytest.skip("this ONNX Runtime has no CUDA provider")
        names = {"input_names": ["X"], "output_names": ["Y"]}
        axes = {"X": {0: "n"}, "Y": {0: "n"}}
        torch.onnx.export(
            net, example, folder / "model.onnx", **names, dynamic_axes=axes, dynamo=False
        )
    return lambda x: net(torch.from_numpy(x)).detach().numpy()


@pytest.mark.parametrize("format", ["torchscript", "pt2", "onnx"])
@pytest.mark.parametrize("staging", [False, True])
def test_batches_and_pipelines_give_the_cpus_answer(repo, serve, torch, format, staging):
    on_cpu = save(torch, repo, format)
    answer = "pb.InferenceResponse([pb.Tensor.from_dlpack('Y', r.inputs()[0])])"
    repo.each("through", CONFIG + GPU_INPUTS, answer)
    steps = [step("net", "X", "a"), step("through", "a", "b"), step("net", "b", "Y")]
    ensemble(repo, "e", CONFIG, *steps)
    client, chance = serve(kind="GPU", gpu_staging=staging), np.random.default_rng(0)
    sent = [chance.random((1 + n % 3, 16), np.float32) for n in range(60)]
    for model, expected in (("net", on_cpu), ("e", lambda x: on_cpu(on_cpu(x)))):
        answers = [background(client.infer, model, {"X": x}) for x in sent]
        for x, y in zip(sent, answers, strict=True):
            np.testing.assert_allclose(y.result()["Y"], expected(x), atol=5e-3)


def test_kind_auto_takes_the_gpu(repo, torch):
    save(torch, repo, "torchscript")
    with Server(repo.path) as server:
        assert server.config("net")["instance_group"][0]["kind"] == "KIND_GPU"


def test_nvml_and_cuda_name_the_same_gpu():
    assert own_gpu() == driver.visible_gpus()[0]
