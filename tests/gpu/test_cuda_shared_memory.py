"""The test's process is the client, since no process can open a handle of its own."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from tests.gpu.test_device_tensors import GPU_INPUTS, IO, producer
from tests.support.client import until
from tests.support.gpu import ClientRegion, fake_only, fake_resources, family, real_only
from tests.support.pipelines import ensemble, step
from tests.support.processes import MantaServe
from tests.support.repository import Repository, io

X = np.int32([1, 2, 3])
MODULES = {"http": triton_http, "grpc": triton_grpc}
ON_CPU = "instance_group { kind: KIND_CPU }"


@pytest.fixture(scope="module", params=["no-ray", pytest.param("ray", marks=pytest.mark.ray)])
def server(request, tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("models"))
    producer(repo)
    repo.each("on_cpu", IO + ON_CPU, "reply(Y=2 * get(r))")
    repo.each("where", IO + GPU_INPUTS, "reply(Y=np.int32([r.inputs()[0].is_cpu()]))")
    repo.each("strings", io("BYTES", [-1]), "reply(Y=get(r) + b'!')")
    ensemble(repo, "pipeline", IO, step("where", "X", "mid"), step("producer", "mid", "Y"))
    flags = ["--model-repository", repo.path, "--allow-client-shm=true"]
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "ray":
            pytest.importorskip("ray")
            patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 1}))
        with MantaServe(*flags, *(["--no-ray"] if request.param == "no-ray" else [])) as server:
            server.await_output("Serving HTTP")
            server.has_ray = request.param == "ray"
            yield server


@pytest.fixture(params=MODULES)
def triton(request, server):
    with server.client.triton(request.param) as client:
        client.module, client.region = MODULES[request.param], ClientRegion()
        client.register_cuda_shared_memory("r", client.region.handle, 0, 1024)
        yield client
        client.unregister_cuda_shared_memory()


def infer(triton, model, data=X, datatype="INT32", offset=0, room=64):
    """X is read at `offset` and Y written at 512. Gives Y's shape."""
    raw = serialize_byte_tensor(data).item() if datatype == "BYTES" else data.tobytes()
    triton.region.write(raw, offset)
    given = triton.module.InferInput("X", list(data.shape), datatype)
    given.set_shared_memory("r", len(raw), offset)
    wanted = triton.module.InferRequestedOutput("Y")
    wanted.set_shared_memory("r", room, 512)
    output = triton.infer(model, [given], outputs=[wanted]).get_output("Y")
    return output["shape"] if isinstance(output, dict) else list(output.shape)


@pytest.mark.parametrize("model", ["producer", "on_cpu"])
@pytest.mark.parametrize("offset", [0, 3])
def test_inputs_and_outputs(triton, model, offset):
    assert infer(triton, model, offset=offset) == [3]
    assert triton.region.read(508, 20) == np.int32([0, 2, 4, 6, 0]).tobytes()


@pytest.mark.parametrize("model", ["where", "pipeline"])
def test_a_model_on_that_gpu_reads_the_region_itself(triton, model):
    triton.region.write(b"\xff" * 4, 512)
    assert infer(triton, model) == [1]
    assert triton.region.read(512, 4) == bytes(4)


def test_strings(triton):
    assert infer(triton, "strings", np.array([b"a", b""], object), "BYTES") == [2]
    assert triton.region.read(512, 11) == b"\2\0\0\0a!\1\0\0\0!"


def test_beside_inline_tensors(triton):
    triton.region.write(X.tobytes())
    given = triton.module.InferInput("X", [3], "INT32")
    given.set_shared_memory("r", 12)
    assert triton.infer("producer", [given]).as_numpy("Y").tolist() == [2, 4, 6]


@pytest.mark.parametrize("model", ["producer", "on_cpu"])
def test_sizes_and_offsets_are_checked(triton, model):
    with pytest.raises(InferenceServerException, match="takes 12 bytes, but its shared_memory_"):
        infer(triton, model, room=8)
    with pytest.raises(InferenceServerException, match="at offset 1020 do not fit"):
        infer(triton, model, offset=1020)
    assert triton.region.read(512, 12) == bytes(12)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"name": "r"}, "already registered"),
        ({"byte_size": 2**40}, "its allocation has"),
        ({"device_id": 99}, "has device_id 99, but the server sees"),
        ({"raw_handle": b"AAAA"}, "has 64 bytes, not 3"),
        ({"raw_handle": base64.b64encode(bytes(64))}, "cannot be opened"),
    ],
)
def test_a_wrong_registration(triton, change, says):
    right = {"name": "other", "raw_handle": triton.region.handle, "device_id": 0, "byte_size": 8}
    with pytest.raises(InferenceServerException, match=says):
        triton.register_cuda_shared_memory(**right | change)
    assert infer(triton, "on_cpu") == [3]


def test_status_and_unregistering_keep_to_their_kind(server, triton):
    status = lambda kind: server.client.call(f"/v2/{kind}sharedmemory/status")[1]  # noqa: E731
    triton.unregister_system_shared_memory()
    triton.unregister_system_shared_memory("r")
    assert status("cuda") == [{"name": "r", "device_id": 0, "byte_size": 1024}]
    assert status("system") == []
    with server.client.triton("grpc") as grpc:
        assert grpc.get_cuda_shared_memory_status("r").regions["r"].byte_size == 1024
    triton.unregister_cuda_shared_memory("r")
    assert status("cuda") == []
    with pytest.raises(InferenceServerException, match="is not registered"):
        infer(triton, "producer")


@fake_only
def test_the_ingress_has_no_context_and_every_process_closes_its_regions(server, triton):
    infer(triton, "producer")
    infer(triton, "on_cpu")
    if server.has_ray:
        titles = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family(server.process)}
        (ingress,) = (pid for pid, title in titles.items() if b":ingress" in title)
        assert not fake_resources("context", ingress)
    triton.unregister_cuda_shared_memory()
    until(lambda: not any(fake_resources("cuda", pid) for pid in family(server.process)), 20)


@real_only
def test_with_tritonclients_own_utilities(server):
    shm = pytest.importorskip("tritonclient.utils.cuda_shared_memory")
    region = shm.create_shared_memory_region("theirs", 12, 0)
    shm.set_shared_memory_region(region, [X])
    with server.client.triton("grpc") as triton:
        triton.register_cuda_shared_memory("theirs", shm.get_raw_handle(region), 0, 12)
        given = triton_grpc.InferInput("X", [3], "INT32").set_shared_memory("theirs", 12)
        wanted = triton_grpc.InferRequestedOutput("Y")
        wanted.set_shared_memory("theirs", 12)
        triton.infer("producer", [given], outputs=[wanted])
        triton.unregister_cuda_shared_memory("theirs")
    assert shm.get_contents_as_numpy(region, np.int32, [3]).tolist() == [2, 4, 6]
    shm.destroy_shared_memory_region(region)
