"""DLPack, and tensors on a GPU in Python models and their pipelines."""

import gc

import numpy as np
import pytest
import triton_python_backend_utils as pb
from tritonclient.utils import _dlpack as theirs
from tritonclient.utils._shared_memory_tensor import SharedMemoryTensor

from serve_app.core import dlpack
from serve_app.core.errors import LoadError, RequestError
from serve_app.core.gpu import driver
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.messages import Request
from serve_app.core.tensors import DTYPES
from serve_app.links.wire import Frame, decode_frame, read_request
from tests.support.client import until
from tests.support.gpu import ON_GPU, fake_only, fake_resources
from tests.support.pipelines import ensemble, step
from tests.support.repository import io

X = {"X": np.int32([1, 2, 3])}
IO = io(dims=[-1])
GPU_INPUTS = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'
WHERE = "reply(Y=text([r.inputs()[0].is_cpu(), get(r).tolist()]))"


def producer(repo, name="producer"):
    """Answers with twice X, on the GPU."""
    body = "def execute(self, requests):\n"
    body += (
        "    return [pb.InferenceResponse([type(self).on_gpu('Y', 2 * get(r))]) for r in requests]"
    )
    return repo.python(name, IO, ON_GPU + body)


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES"}))
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_every_datatype_passes_through_dlpack_uncopied(datatype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(DTYPES[datatype])
    original = DeviceTensor.from_host(array, 0)
    tensor = pb.Tensor.from_dlpack("T", dlpack.to_capsule(original))
    assert not tensor.is_cpu() and tensor.__dlpack_device__() == (2, 0)
    for again in (dlpack.from_dlpack(tensor), dlpack.from_dlpack(tensor.to_dlpack())):
        assert (again.dtype, again.shape, again.address) == (array.dtype, shape, original.address)
    assert tensor.as_numpy().tobytes() == array.tobytes()


def test_tritonclient_reads_and_makes_the_same_capsules():
    original = DeviceTensor.from_host(np.float32([[1, 2, 3], [4, 5, 6]]), 0)
    capsule = dlpack.to_capsule(original)
    seen = theirs.get_managed_tensor(capsule).dl_tensor
    assert (seen.device.device_type.value, seen.device.device_id) == (2, 0)
    assert (seen.data, seen.shape[:2], seen.dtype.bits) == (original.address, [2, 3], 32)
    second_row = SharedMemoryTensor("FP32", [3], original.address, 12, 12, 0)
    assert dlpack.from_dlpack(second_row.__dlpack__()).to_host().tolist() == [4, 5, 6]


def test_a_strided_tensor_arrives_on_the_cpu_with_its_values():
    array = np.arange(12, dtype=np.int32).reshape(3, 4)
    original = DeviceTensor.from_host(array, 0)
    view = np.asarray(dlpack._DeviceMemory(original, array.dtype))[::-1, 1::2].T
    capsule = view.__dlpack__()
    dlpack._header(capsule).device_type = dlpack.CUDA
    tensor = pb.Tensor.from_dlpack("T", capsule)
    assert tensor.is_cpu() and tensor.as_numpy().tolist() == array[::-1, 1::2].T.tolist()


def test_a_capsule_is_taken_once():
    capsule = dlpack.to_capsule(DeviceTensor.from_host(np.int32([1]), 0))
    pb.Tensor.from_dlpack("T", capsule)
    with pytest.raises(pb.TritonModelException, match="used already"):
        pb.Tensor.from_dlpack("T", capsule)


@pytest.mark.parametrize("keep_on_gpu", [False, True])
def test_an_output_is_read_after_its_stream_has_written_it_and_then_stays(keep_on_gpu):
    buffer, later = (DeviceTensor.from_host(np.int32([n]), 0) for n in (0, 7))
    tensor, stream = pb.Tensor.from_dlpack("T", dlpack.to_capsule(buffer)), driver.Stream(0)
    stream.copy(buffer.address, later.address, 4)
    exported = tensor._export(False, keep_on_gpu)
    zero = np.int32([0])
    driver.copy(0, buffer.address, zero.ctypes.data, 4)  # The model uses its buffer again.
    assert (exported.to_host() if keep_on_gpu else exported).tolist() == [7]


@fake_only
def test_memory_lives_as_long_as_any_view_of_it(repo, serve):
    gc.collect()
    until(lambda: fake_resources("cuda") == 0, 10)
    view = dlpack.from_dlpack(dlpack.to_capsule(DeviceTensor.from_host(np.int32([5, 6]), 0)))[1:2]
    gc.collect()
    assert view.to_host().tolist() == [6] and fake_resources("cuda") == 1
    del view
    producer(repo)
    ensemble(repo, "e", IO, step("producer", "X", "mid"), step("producer", "mid", "Y"))
    client = serve()
    assert all(client.infer("e", X)["Y"].tolist() == [4, 8, 12] for _ in range(20))
    until(lambda: fake_resources("cuda") == 0, 10)


def test_a_failure_of_cuda_is_an_error_with_its_name():
    with pytest.raises(RequestError, match="cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY"):
        DeviceTensor.empty(np.dtype(np.uint8), [2**50], 0)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_client_gets_an_output_that_was_on_the_gpu(repo, serve, protocol):
    producer(repo)
    assert serve().infer("producer", X, protocol)["Y"].tolist() == [2, 4, 6]


@pytest.mark.parametrize("defaults", [{}, {"pool": "main", "pool_python": True}])
@pytest.mark.parametrize(("more", "is_cpu"), [("", True), (GPU_INPUTS, False)])
def test_a_step_gets_its_input_on_the_gpu_if_it_asks(repo, serve, defaults, more, is_cpu):
    producer(repo)
    config = io(dims=[-1], out="BYTES", out_dims=[1])
    repo.each("consumer", config + more, WHERE)
    ensemble(repo, "e", config, step("producer", "X", "mid"), step("consumer", "mid", "Y"))
    assert serve(model_defaults=defaults).told("e", X) == [is_cpu, [2, 4, 6]]


def test_the_parameter_is_yes_or_no(repo, serve):
    repo.each("m", IO + GPU_INPUTS.replace('"no"', '"never"'))
    with pytest.raises(LoadError, match="FORCE_CPU_ONLY_INPUT_TENSORS must be yes or no"):
        serve()


@pytest.mark.parametrize(
    ("callee", "preferred", "is_cpu"),
    [
        ("producer", "", False),
        ("producer", "pb.TRITONSERVER_MEMORY_CPU", True),
        ("on_cpu", "", True),
        ("on_cpu", "pb.TRITONSERVER_MEMORY_GPU", False),
        ("on_cpu", "pb.TRITONSERVER_MEMORY_GPU, 99", True),
    ],
)
def test_preferred_memory(repo, serve, callee, preferred, is_cpu):
    producer(repo)
    repo.each("on_cpu", IO, "reply(Y=2 * get(r))")
    more = preferred and f"preferred_memory=pb.PreferredMemory({preferred})"
    body = f"""
        def execute(self, requests):
            call = pb.InferenceRequest(
                model_name="{callee}", inputs=requests[0].inputs(),
                requested_output_names=["Y"], {more}
            )
            (y,) = call.exec().output_tensors()
            return [reply(Y=text([y.is_cpu(), y.as_numpy().tolist()]))]
    """
    repo.python("m", io(dims=[-1], out="BYTES", out_dims=[1]), body)
    assert serve().told("m", X) == [is_cpu, [2, 4, 6]]


def test_a_tensor_leaves_its_process_through_the_host():
    frame = Frame()
    frame.add_request(1, Request({"X": DeviceTensor.from_host(X["X"], 0)}, keep_on_gpu=True), False)
    _, (message,) = decode_frame(frame.encode(0))
    request = read_request(message, frame.attachments)
    assert request.inputs["X"].tolist() == [1, 2, 3] and not request.keep_on_gpu
