import gzip
import json
import math
import zlib

import numpy as np
import pytest

from tests.support.client import given

INFER = "/v2/models/echo/infer"
SPLIT = "Inference-Header-Content-Length"
BODY = json.dumps({"inputs": [given("INT32", "INT32", [1, 2], [1, 2])]}).encode()


def echo(client, datatype, shape, data):
    return client.post("echo", given(datatype, datatype, shape, data))


@pytest.mark.parametrize(
    ("datatype", "data", "expected"),
    [
        ("BOOL", [True, False], [True, False]),
        ("UINT64", [0, 2**64 - 1], [0, 2**64 - 1]),
        ("INT64", [-(2**63), 2**63 - 1], [-(2**63), 2**63 - 1]),
        ("INT8", [[-128, 127]], [-128, 127]),
        ("INT16", [[[1], 2]], [1, 2]),
        ("FP16", [0.5, 65504], [0.5, 65504]),
        ("BF16", [0.5, -math.inf], [0.5, -math.inf]),
        ("FP32", [0.1, math.inf], [0.10000000149011612, math.inf]),
        ("FP64", [1e308, -2], [1e308, -2]),
        ("BYTES", ["NaN ☃", 'a"\n\\'], ["NaN ☃", 'a"\n\\']),
    ],
)
def test_json_values(client, datatype, data, expected):
    status, reply = echo(client, datatype, [1, 2], data)
    assert (status, reply["outputs"]) == (
        200,
        [given(f"out_{datatype}", datatype, [1, 2], expected)],
    )


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_nan_travels_both_ways(client, datatype):
    nan, one = echo(client, datatype, [1, 2], [math.nan, 1])[1]["outputs"][0]["data"]
    assert math.isnan(nan) and one == 1


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "says"),
    [
        ("UINT8", [1, 1], [256], "cannot hold"),
        ("UINT64", [1, 1], [-1], "cannot hold"),
        ("INT64", [1, 1], [2**63], "cannot hold"),
        ("FP16", [1, 2], [math.inf, 70000], "cannot hold"),
        ("BF16", [1, 1], [1e39], "cannot hold"),
        ("FP32", [1, 1], [1e39], "cannot hold"),
        ("FP64", [1, 1], [10**400], "too large"),
        ("INT32", [1, 1], [1.5], "whole numbers, not 1.5"),
        ("INT32", [1, 1], [True], "whole numbers, not True"),
        ("FP32", [1, 1], ["1"], "numbers, not '1'"),
        ("FP32", [1, 1], [[None]], "numbers, not None"),
        ("BOOL", [1, 1], [1], "true or false"),
        ("BYTES", [1, 1], [1], "strings"),
        ("INT32", [1, 2], [1], "has 1 values"),
        ("INT32", [10**6, 10**6], [1], "has 1 values"),
        ("INT32", [-1, -1], [1], "negative size"),
        ("BYTES", [2, 1_000_000], [""], "has 1 values"),
        ("BYTES", [2, 1_000_001], [""], "more than 2000000 strings"),
        ("INT32", [2**62, 4], [], "too large a shape"),
        ("INT32", [2**70, 0], [], "too large a shape"),
        ("INT32", [1, 1], json.loads("[" * 50 + "1" + "]" * 50), "nested"),
    ],
)
def test_wrong_values_are_refused(client, datatype, shape, data, says):
    status, reply = echo(client, datatype, shape, data)
    assert status == 400 and says in reply["error"] and f"'{datatype}'" in reply["error"]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b"{nope", "not valid JSON"),
        (b'{"id": "\xff", "inputs": []}', "not valid JSON"),
        (b'{"id": "\\ud800", "inputs": []}', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b"{}", "`inputs`"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
        ({"inputs": [{"name": "BOOL", "datatype": "BOOL", "data": []}]}, "`shape`"),
        ({"inputs": [{"name": "BOOL", "datatype": "BOOL", "shape": [1, 1]}]}, "neither data"),
        ({"inputs": [given("BOOL", "BOOL", [1, 1], [True])] * 2}, "twice"),
        ({"inputs": [], "id": 5}, "$.id"),
        ({"inputs": [], "parameters": {"p": [1]}}, "'p'"),
        ({"inputs": [], "parameters": {"p": 2**64}}, "64 bits"),
        ({"inputs": [], "parameters": {"priority": -1}}, "'priority'"),
        ({"inputs": [], "parameters": {"sequence_start": 1}}, "true or false"),
        ({"inputs": [], "parameters": {"triton_x": 1}}, "reserved"),
        (
            {"inputs": [], "outputs": [{"name": "Y", "parameters": {"shared_memory_region": "r"}}]},
            "shared memory",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_wrong_bodies_are_refused(client, body, says):
    status, reply = client.call(INFER, body)
    assert status == 400 and says in reply["error"]


def test_json_as_windows_saves_it(client):
    saved = b"\xef\xbb\xbf" + json.dumps(json.loads(BODY), indent=2).replace("\n", "\r\n").encode()
    assert client.call(INFER, saved) == client.call(INFER, BODY + b"\0") == client.call(INFER, BODY)


def test_parameters_of_every_type_reach_the_model(client):
    parameters = {"b": False, "i": -(2**63), "u": 2**64 - 1, "d": 1.5, "s": "x"}
    x = given("X", "INT32", [1], [1], parameters=parameters | {"list": [1], "none": None})
    seen = json.loads(client.post("seen", x, parameters=parameters)[1]["outputs"][0]["data"][0])
    assert seen["parameters"] == seen["of_input"] == parameters


def binary(client, datatype, shape, data, size=None, **more):
    parameters = {"binary_data_size": len(data) if size is None else size}
    x = {"name": datatype, "datatype": datatype, "shape": shape, "parameters": parameters, **more}
    head = json.dumps({"inputs": [x]}).encode()
    return client.call(INFER, head + data, {SPLIT: str(len(head))})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("INT32", [1, 2], bytes(7)), "has 7 bytes"),
        (("INT32", [1, 2], bytes(4), 8), "only 4 bytes"),
        (("INT32", [1, 2], bytes(9), 8), "1 bytes more"),
        (("INT32", [1, 2], bytes(8), -8), "binary_data_size"),
        (("BYTES", [1, 1], b"\xff\xff\xff\xffa"), "not the 1 strings"),
        (("BYTES", [1, 1], bytes(8)), "not the 1 strings"),
        (("BYTES", [10**6, 10**6], bytes(8)), "strings"),
        (("BYTES", [1, 1], b"\x01\0\0\0\xff"), "not UTF-8"),
    ],
)
def test_wrong_binary_data_is_refused(client, arguments, says):
    status, reply = binary(client, *arguments)
    assert status == 400 and says in reply["error"]


@pytest.mark.parametrize("length", ["x", "-1", "99999", "9" * 5000, ""])
def test_wrong_header_length(client, length):
    status, reply = client.call(INFER, BODY, {SPLIT: length})
    assert status == 400 and SPLIT in reply["error"]


def test_an_output_overrides_binary_data_output(client):
    body = {
        "inputs": [given(name, "INT32", [1, 4], [3] * 4) for name in "AB"],
        "parameters": {"binary_data_output": True},
        "outputs": [{"name": "SUM"}, {"name": "DIFF", "parameters": {"binary_data": False}}],
    }
    response, data = client.raw("/v2/models/addsub/infer", body)
    split = int(response.getheader(SPLIT))
    assert [out.get("data") for out in json.loads(data[:split])["outputs"]] == [None, [0] * 4]
    assert data[split:] == np.int32([6] * 4).tobytes()


def test_raw_binary_requests(client):
    def ask(model, data):
        response, body = client.raw(f"/v2/models/{model}/infer", data, {SPLIT: "0"})
        return response.status, body[int(response.getheader(SPLIT, -4)) + 4 :]

    assert json.loads(ask("seen", bytes(12))[1])["shape"] == [3]
    assert ask("one%20text", b"\xff\x00") == (200, b"\xff\x00")
    assert ask("seen", bytes(13))[0] == ask("addsub", bytes(16))[0] == 400


@pytest.mark.parametrize(
    ("coding", "body", "status", "says"),
    [
        ("gzip", gzip.compress(bytes(20_000_001)), 400, "http_max_input_size"),
        ("gzip", gzip.compress(BODY)[:-9], 400, "whole gzip"),
        ("gzip", zlib.compress(BODY), 400, "not valid gzip"),
        ("br", BODY, 415, "Content-Encoding"),
    ],
    ids=["bomb", "cut short", "wrong coding", "unknown coding"],
)
def test_wrong_compression(client, coding, body, status, says):
    got, reply = client.call(INFER, body, {"Content-Encoding": coding})
    assert got == status and says in reply["error"]


@pytest.mark.parametrize(
    ("accepted", "used"),
    [("gzip;q=0.1, deflate", "deflate"), ("br, GZIP", "gzip"), ("gzip;q=0", None), ("br", None)],
)
def test_accept_encoding(client, accepted, used):
    response, _ = client.raw(INFER, BODY, {"Accept-Encoding": accepted})
    assert response.getheader("Content-Encoding") == used


def test_routes_and_methods(client):
    assert client.call("/v2/health/live?probe=1")[0] == 200
    assert client.call("/v2/models/echo/nope")[0] == 404
    assert client.call(INFER)[0] == client.call("/v2/health/live", b"x")[0] == 405


def test_the_config_has_plain_numbers_and_defaults(client):
    config = client.call("/v2/models/addsub/config")[1]
    assert config["input"][0]["dims"] == [4] and config["input"][0]["optional"] is False
    assert config["version_policy"] == {"latest": {"num_versions": 2}}
    assert config["default_model_filename"] == "model.py"
