import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from serve_app.core.tensors import DTYPES
from tests.support.client import PROTOCOLS, inputs

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)
AB = {"A": np.int32([[4, 9, 1, 7]]), "B": np.int32([[1, 1, 1, 1]])}


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    if dtype.kind in "fV":
        return np.array([[-0.5, np.inf, np.nan, ml_dtypes.finfo(dtype).max]], dtype)
    return np.array([[b"", b"\xff\x00"]] if dtype.hasobject else [[True, False]], dtype)


def status(protocol, http, grpc):
    return str(http) if protocol == "http" else f"StatusCode.{grpc}"


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_comes_back_unchanged(client, protocol, datatype):
    array = extremes(DTYPES[datatype])
    got = client.infer("echo", {datatype: array}, protocol)[f"out_{datatype}"]
    assert (got.dtype, got.shape) == (array.dtype, array.shape)
    assert (
        got.tolist() == array.tolist() if datatype == "BYTES" else got.tobytes() == array.tobytes()
    )


@pytest.mark.parametrize("shape", [(0, 3), (2, 2_000_000)])
def test_empty_and_large_tensors(client, protocol, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert np.array_equal(client.infer("echo", {"INT32": array}, protocol)["out_INT32"], array)


def test_health_metadata_and_config(client, protocol):
    as_json = {"as_json": True} if protocol == "grpc" else {}
    with client.triton(protocol) as triton:
        assert triton.is_server_live() and triton.is_server_ready()
        assert [triton.is_model_ready("addsub", v) for v in ("", "2", "1")] == [True, True, False]
        assert not triton.is_model_ready("nobody")
        assert "binary_tensor_data" in triton.get_server_metadata(**as_json)["extensions"]
        metadata = triton.get_model_metadata("addsub", **as_json)
        assert (metadata["versions"], metadata["platform"]) == (["2", "10"], "python")
        assert list(map(int, metadata["inputs"][0]["shape"])) == [-1, 4]
        assert triton.get_model_metadata("addsub", "2", **as_json)["versions"] == ["2"]
        config = triton.get_model_config("addsub", "2", **as_json)
        assert config.get("config", config)["max_batch_size"] == 8
        assert triton.is_model_ready("one text")


@pytest.mark.parametrize(("asked", "served"), [("", "10"), ("2", "2")])
def test_version_and_id_are_reported(client, protocol, asked, served):
    module = triton_http if protocol == "http" else triton_grpc
    with client.triton(protocol) as triton:
        result = triton.infer("addsub", inputs(module, AB), model_version=asked, request_id="r-1")
    reply = result.get_response() if protocol == "http" else result.get_response(as_json=True)
    assert (reply["model_version"], reply["id"]) == (served, "r-1")


def test_only_the_requested_outputs_are_returned(client, protocol):
    got = client.infer("addsub", AB, protocol, outputs=["DIFF"])
    assert {name: array.tolist() for name, array in got.items()} == {"DIFF": [[3, 8, 0, 6]]}


@pytest.mark.parametrize("correlation_id", [7, "seven"])
def test_the_model_sees_the_requests_options(client, protocol, correlation_id):
    parameters = {"text": "é", "number": -3, "flag": True, "ratio": 0.25}
    seen = client.told(
        "seen",
        protocol=protocol,
        request_id="r",
        sequence_id=correlation_id,
        sequence_start=True,
        sequence_end=True,
        timeout=5_000_000,
        parameters=parameters,
    )
    assert seen["parameters"] == parameters and seen["parameters"]["flag"] is True
    assert (seen["id"], seen["correlation_id"]) == ("r", correlation_id)
    assert (seen["flags"], seen["timeout"]) == (3, 5_000_000)


def test_classification(client, protocol):
    module = triton_http if protocol == "http" else triton_grpc
    wanted = [module.InferRequestedOutput(n, class_count=k) for n, k in (("SUM", 2), ("DIFF", 9))]
    with client.triton(protocol) as triton:
        result = triton.infer("addsub", inputs(module, AB), outputs=wanted)
    assert result.as_numpy("SUM").tolist() == [[b"10:1:east", b"8:3:west"]]
    assert result.as_numpy("DIFF").tolist() == [[b"8:1", b"6:3", b"3:0", b"0:2"]]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
@pytest.mark.parametrize("size", [4, 100_000])
def test_compression(client, protocol, coding, size):
    names = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(names if protocol == "http" else ["compression_algorithm"], coding)
    array = np.arange(size, dtype=np.int32).reshape(2, -1)
    got = client.infer("echo", {"INT32": array}, protocol, **options)
    assert np.array_equal(got["out_INT32"], array)


@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        ({"A": AB["A"]}, "lacks inputs that 'addsub' needs: ['B']"),
        (AB | {"C": AB["A"]}, "no input 'C'"),
        (AB | {"B": np.int64([[1] * 4])}, "input 'B' has datatype 'INT64'"),
        (AB | {"B": np.int32([1] * 4)}, "input 'B' has shape [4]"),
        (AB | {"B": np.ones((2, 4), np.int32)}, "differ in batch size"),
        (dict.fromkeys("AB", np.ones((9, 4), np.int32)), "input 'A' has batch size 9"),
        (dict.fromkeys("AB", np.ones((0, 4), np.int32)), "input 'A' has batch size 0"),
    ],
)
def test_a_wrong_tensor_is_named(client, protocol, arrays, says):
    with pytest.raises(InferenceServerException) as error:
        client.infer("addsub", arrays, protocol)
    assert error.value.status() == status(protocol, 400, "INVALID_ARGUMENT")
    assert says in error.value.message()


@pytest.mark.parametrize(
    ("model", "options", "http", "grpc"),
    [
        ("nobody", {}, 404, "NOT_FOUND"),
        ("addsub", {"model_version": "1"}, 404, "NOT_FOUND"),
        ("addsub", {"model_version": "x"}, 400, "INVALID_ARGUMENT"),
        ("addsub", {"outputs": ["nope"]}, 400, "INVALID_ARGUMENT"),
        ("addsub", {"sequence_id": "x" * 129}, 400, "INVALID_ARGUMENT"),
    ],
)
def test_statuses_of_wrong_requests(client, protocol, model, options, http, grpc):
    with pytest.raises(InferenceServerException) as error:
        client.infer(model, AB, protocol, **options)
    assert error.value.status() == status(protocol, http, grpc)


@pytest.mark.parametrize(
    ("code", "http", "grpc"),
    [
        (0, 400, "UNKNOWN"),
        (1, 500, "INTERNAL"),
        (2, 404, "NOT_FOUND"),
        (3, 400, "INVALID_ARGUMENT"),
        (4, 503, "UNAVAILABLE"),
        (5, 501, "UNIMPLEMENTED"),
        (6, 400, "ALREADY_EXISTS"),
        (7, 400, "CANCELLED"),
    ],
)
def test_a_models_error_keeps_its_code_however_long(client, protocol, code, http, grpc):
    with pytest.raises(InferenceServerException) as error:
        client.infer("failing", {"X": np.int32([code])}, protocol)
    assert error.value.status() == status(protocol, http, grpc)
    assert error.value.message().startswith("néné")
