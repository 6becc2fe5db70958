"""System shared memory, through the real clients."""

import os
import queue
import uuid
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from serve_app.storage.shared_memory.registry import RegionRegistry
from tests.support.client import PROTOCOLS, Gate, background, inputs, until
from tests.support.local import LocalServer, run
from tests.support.repository import Repository

MODULES = {"http": triton_http, "grpc": triton_grpc}
NUMBERS = np.int32([[1, 2, 3, 4]])
STATUS = "/v2/systemsharedmemory/status"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("shared"))
    repo.echo()
    repo.gated()
    server = LocalServer(repo, allow_client_shm=True)
    yield server.client
    server.stop()


@pytest.fixture
def file():
    path = Path(f"/dev/shm/manta-test-{uuid.uuid4().hex}")
    path.write_bytes(NUMBERS.tobytes().ljust(256, b"\0"))
    yield path
    for each in path.parent.glob(f"*{path.name}*"):
        each.unlink()


@pytest.fixture
def on(served, file):
    """With `file` registered as r."""
    assert register(served, "r", file.name)[0] == 200
    yield served
    assert served.call("/v2/systemsharedmemory/unregister", b"")[0] == 200


def register(client, name, key, **more):
    body = {"key": key, "byte_size": 256} | more
    return client.call(f"/v2/systemsharedmemory/region/{name}/register", body)


def place(size=16, offset=0, region="r", **more):
    names = ("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset")
    return dict(zip(names, (region, size, offset), strict=True)) | more


def echo(client, source=None, target=None):
    tensor = {
        "name": "INT32",
        "datatype": "INT32",
        "shape": [1, 4],
        "parameters": source or place(),
    }
    return client.post("echo", tensor, outputs=[{"name": "out_INT32", "parameters": target}])


@pytest.mark.parametrize("way", [*PROTOCOLS, "stream"])
def test_shared_tensors_mix_with_inline_ones(served, file, way):
    module = MODULES.get(way, triton_grpc)
    words, inline = np.array([[b"ray", b"\xff"]], object), np.float32([[0.5]])
    packed = serialize_byte_tensor(words).item()
    file.write_bytes((bytes(8) + NUMBERS.tobytes() + packed).ljust(256, b"\0"))
    tensors = inputs(module, {"INT32": NUMBERS, "FP32": inline, "BYTES": words})
    tensors[0].set_shared_memory("a/b", 16)
    tensors[2].set_shared_memory("a/b", len(packed), 16)
    wanted = [module.InferRequestedOutput(f"out_{each.name()}") for each in tensors]
    wanted[0].set_shared_memory("a/b", 32, 100)
    wanted[2].set_shared_memory("a/b", 48, 200)
    with served.triton("http" if way == "http" else "grpc") as triton:
        with served.triton("grpc") as other:
            other.register_system_shared_memory("a/b", f"/{file.name}", 248, 8)
            assert other.get_system_shared_memory_status().regions["a/b"].offset == 8
        row = {"name": "a/b", "key": f"/{file.name}", "offset": 8, "byte_size": 248}
        assert served.call("/v2/systemsharedmemory/region/a%2Fb/status") == (200, [row])
        if way == "stream":
            results = queue.Queue()
            triton.start_stream(lambda result, error: results.put(result or error))
            triton.async_stream_infer("echo", tensors, outputs=wanted)
            result = results.get(timeout=30)
        else:
            result = triton.infer("echo", tensors, outputs=wanted)
        triton.unregister_system_shared_memory()
    assert result.as_numpy("out_FP32") == inline
    assert file.read_bytes()[108:124] == NUMBERS.tobytes()
    assert file.read_bytes()[208:].startswith(packed)
    assert served.call(STATUS) == (200, [])


@pytest.mark.parametrize(
    ("source", "target", "status", "says"),
    [
        (place(offset=241), None, 400, "do not fit"),
        (place(offset=2**64 - 1), None, 400, "do not fit"),
        (place(offset=-1), None, 400, "whole number"),
        (place(size=12), None, 400, "takes 16"),
        (place(region="other"), None, 404, "not registered"),
        (place(region=5), None, 400, "string"),
        (place(binary_data_size=0), None, 400, "data as well"),
        (None, place(offset=250), 400, "do not fit"),
        (None, place(size=8, offset=32), 400, "takes 16 bytes"),
        (None, place(classification=1), 400, "both"),
        (None, place(binary_data=True), 400, "both"),
    ],
)
def test_wrong_places(on, file, source, target, status, says):
    before, answer = file.read_bytes(), echo(on, source, target)
    assert answer[0] == status and says in answer[1]["error"]
    assert file.read_bytes() == before


def test_wrong_registrations(on, file, tmp_path):
    def refusal(key, name="s", **more):
        status, body = register(on, name, key, **more)
        assert status == 400
        return body["error"]

    assert "already" in refusal(file.name, "r")
    assert "257" in refusal(file.name, offset=1)
    assert "$.byte_size" in refusal(file.name, byte_size=-1)
    assert "No such file" in refusal(f"{file.name}-absent")
    (outside := tmp_path / "outside").write_bytes(bytes(256))
    for key in (f"../..{outside}", str(outside), "..", "/", f"{file.name}\0"):
        assert "not a name" in refusal(key)
    file.with_name(f"plasma{file.name}").write_bytes(bytes(256))
    assert "reserved" in refusal(f"//plasma{file.name}")
    file.with_suffix(".soft").symlink_to(outside)
    file.with_suffix(".hard").hardlink_to(file)
    os.mkfifo(file.with_suffix(".pipe"))
    for kind in ("soft", "hard", "pipe"):
        assert "a link, or no plain file" in refusal(f"{file.name}.{kind}")


def test_a_region_that_shrinks_or_goes(on, file):
    os.truncate(file, 20)
    assert echo(on)[1]["outputs"][0]["data"] == [1, 2, 3, 4]
    assert "shrunk" in echo(on, place(offset=16))[1]["error"]
    assert "shrunk" in echo(on, target=place(offset=16))[1]["error"]
    with file.open():  # So that the new file cannot have its inode.
        file.unlink()
        assert "No such file" in echo(on)[1]["error"]
        file.write_bytes(bytes(256))
    assert "register it again" in echo(on)[1]["error"]


def test_a_region_that_shrinks_under_a_request_is_not_grown(on, file, tmp_path):
    gate = Gate(tmp_path / "gate")
    tensor = {"name": "X", "datatype": "BYTES", "shape": [1, 1], "data": [str(gate.path)]}
    answer = background(on.post, "gated", tensor, outputs=[{"name": "Y", "parameters": place()}])
    until(lambda: gate.reached)
    os.truncate(file, 0)
    gate.open()
    assert "shrunk" in answer.result()[1]["error"] and file.stat().st_size == 0


def test_registrations_survive_a_hand_over(on):
    server = on.server
    server.hand_over(1)
    assert echo(on)[0] == 200


def test_siblings_see_each_change_and_a_fresh_server_none(file, tmp_path):
    first, second, stranger, fresh = (RegionRegistry() for _ in range(4))
    for registry, group in ((first, "a"), (second, "a"), (stranger, "b")):
        registry.open(group, tmp_path)
    for size in range(1, 5):
        run(first.unregister("r"))
        assert second.status("") == []
        run(first.register("r", file.name, 0, size))
        assert second.status("r")[0]["byte_size"] == size and stranger.status("") == []
    first.close()
    second._table._members.close()  # As its death would.
    fresh.open("a", tmp_path)
    assert fresh.status("") == []


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_while_it_is_off_and_for_cuda(client, file, protocol):
    with client.triton(protocol) as triton:
        as_json = {"as_json": True} if protocol == "grpc" else {}
        assert not triton.get_system_shared_memory_status(**as_json)
        assert not triton.get_cuda_shared_memory_status(**as_json)
        for name in ("", "r"):
            triton.unregister_system_shared_memory(name)
            triton.unregister_cuda_shared_memory(name)
        with pytest.raises(InferenceServerException, match="shared memory is off"):
            triton.register_cuda_shared_memory("r", b"AAAA", 0, 16)
        with pytest.raises(InferenceServerException, match="--allow-client-shm true"):
            triton.register_system_shared_memory("r", file.name, 16)
        tensor = MODULES[protocol].InferInput("INT32", [1, 4], "INT32").set_shared_memory("r", 16)
        with pytest.raises(InferenceServerException, match="--allow-client-shm true"):
            triton.infer("echo", [tensor])
