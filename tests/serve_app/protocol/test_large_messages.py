"""A message that is handled in chunks gives what it would give if it were handled whole."""

import base64
import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.core.messages import Response
from serve_app.core.tensors import DATATYPES, DTYPES, from_buffer, to_buffer
from serve_app.protocol import generate, grpc_infer, http_infer, repository
from serve_app.storage.shared_memory.registry import RegionRegistry
from tests.fuzz.requests import EVERY_TYPE
from tests.support.in_memory import model_of
from tests.support.properties import arrays, exactly, seeded

MODEL = model_of(EVERY_TYPE)
CHUNK_BYTES = st.sampled_from([16, 24, 64])
TEXT = st.text('a,"\\[]{}:é😀\n\0', max_size=30)
NUMBERS = st.floats() | st.floats(-9, 9) | st.integers(-300, 300)
JUNK = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
WHOLE = st.integers(0, 127) | st.integers(0, 127) | st.integers(-(2**65), 2**65)
VALUES = {"b": st.booleans(), "i": WHOLE, "u": WHOLE, "f": NUMBERS, "V": NUMBERS, "O": TEXT}


def outcome(work):
    try:
        return work()
    except RequestError as error:
        return str(error)


def both_ways(chunk_bytes, work):
    whole = outcome(work)
    tiny = {"LARGE_BYTES": 0, "MANY_VALUES": 0, "CHUNK_VALUES": 2, "CHUNK_BYTES": chunk_bytes}
    with mock.patch.multiple(offload, **tiny):
        return whole, outcome(work)


def read_http(text):
    request, _ = http_infer.decode(MODEL.signature, text, None, RegionRegistry())
    return exactly(request.inputs), request.id, repr(request.parameters), request.outputs


@st.composite
def bodies(draw):
    datatype = draw(st.sampled_from(list(DTYPES)))
    data = draw(st.lists(VALUES[DTYPES[datatype].kind], max_size=20))
    count = len(data) + draw(st.sampled_from([0, 0, 0, 0, 1, 2]))
    if draw(st.integers(0, 4)) == 0:
        data.insert(draw(st.integers(0, len(data))), draw(JUNK))
    for _ in range(draw(st.integers(0, 3))):
        start, end = sorted(draw(st.integers(0, len(data))) for _ in range(2))
        data[start:end] = [data[start:end]]
    tensor = {"data": data, "name": datatype, "datatype": datatype, "shape": [1, count]}
    body = {"junk": draw(JUNK), "inputs": [tensor], "id": draw(TEXT)}
    body["parameters"] = draw(st.dictionaries(TEXT, NUMBERS | TEXT | JUNK, max_size=2))
    style = {"ensure_ascii": draw(st.booleans()), "indent": draw(st.sampled_from([None, 0, 7]))}
    return json.dumps(body, **style).encode()


@seeded(400)
@given(bodies(), CHUNK_BYTES, st.sampled_from([b"%b", b"\xef\xbb\xbf%b", b" %b\n\0"]))
def test_json_requests(body, chunk_bytes, frame):
    whole, chunked = both_ways(chunk_bytes, lambda: read_http(frame % body))
    assert chunked == whole


@seeded(300)
@given(bodies(), CHUNK_BYTES, st.data())
def test_damaged_json_is_refused_either_way_or_neither(body, chunk_bytes, data):
    at = data.draw(st.integers(0, len(body) - 1))
    other = data.draw(st.sampled_from([b"", *(bytes([mark]) for mark in b',:"[]{}\\1 ')]))
    damaged = body[:at] + other + body[at + 1 :]
    whole, chunked = both_ways(chunk_bytes, lambda: read_http(damaged))
    assert chunked == whole or type(chunked) is type(whole) is str


@pytest.mark.parametrize("depth", [32, 33, 34])
def test_the_limit_on_nesting(depth):
    data = b"[" * depth + b"1, " * 19 + b"1" + b"]" * depth
    body = b'{"inputs": [{"name": "INT8", "datatype": "INT8", "shape": [1, 20], "data": %b}]}'
    whole, chunked = both_ways(16, lambda: read_http(body % data))
    assert chunked == whole and isinstance(whole, str) == (depth > 33)


@seeded(60)
@given(st.lists(NUMBERS, max_size=20), TEXT, CHUNK_BYTES)
def test_generate_requests(numbers, text, chunk_bytes):
    body = json.dumps({"FP32": numbers, "parameters": {"BYTES": text}}).encode()
    whole, chunked = both_ways(
        chunk_bytes, lambda: exactly(generate.decode(MODEL.signature, body).inputs)
    )
    assert chunked == whole


@seeded(100)
@given(st.lists(arrays(True) | arrays(False), max_size=3), st.integers(0, 3), CHUNK_BYTES)
def test_replies(found, classes, chunk_bytes):
    response = Response({DATATYPES[array.dtype]: array for array in found}, parameters={"a": "\0"})
    counts = {"FP32": classes, "INT8": classes}

    def typed():
        parts = grpc_infer.ResponseFormat(counts, {}).encode_typed(MODEL, "id", response)
        return service_pb2.ModelInferResponse.FromString(b"".join(parts)).SerializeToString()

    for encode in (
        typed,
        lambda: http_infer.ResponseFormat(classes=counts).encode(MODEL, "id", response),
        lambda: b"".join(grpc_infer.PLAIN.encode(MODEL, "id", response)),
        lambda: generate.encode(MODEL, "id", response),
    ):
        whole, chunked = both_ways(chunk_bytes, encode)
        assert chunked == whole


@seeded(150)
@given(arrays(False), st.integers(1, 9), st.sampled_from([0, 0, 1]), st.sampled_from([0, 0, 3]))
def test_typed_grpc_requests(array, repeats, more, cut):
    array, datatype = np.tile(array, repeats), DATATYPES[array.dtype]
    message = service_pb2.ModelInferRequest(id="id" * repeats**2)
    shape = [array.shape[0], array.shape[1] + more]
    tensor = message.inputs.add(name=datatype, datatype=datatype, shape=shape)
    getattr(tensor.contents, grpc_infer._CONTENTS[datatype]).extend(array.ravel().tolist())
    data = message.SerializeToString()[: -cut or None]

    def decode():
        parsed = grpc_infer.parse_request(data)
        request, _ = grpc_infer.decode(MODEL.signature, *parsed, RegionRegistry())
        return exactly(request.inputs), request.id

    whole, chunked = both_ways(16, decode)
    assert chunked == whole


@seeded(150)
@given(st.binary(max_size=60), st.integers(0, 80), st.sampled_from(["", "\n", "=", "A", "é", "!"]))
def test_files_in_a_load(content, at, extra):
    text = base64.b64encode(content).decode()
    text = text[:at] + extra + text[at:]
    try:
        expected = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        expected = "parameter 'file:1/a' is not base64"
    body = json.dumps({"parameters": {"config": "{}", "file:1/a": text}}).encode()
    assert both_ways(16, lambda: repository.http_override(body).files["1/a"]) == (expected,) * 2


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_a_small_multiple_of_the_text_and_the_tensor():
    array = np.ones((1, 500_000), np.float32)
    data = json.dumps(array.tolist()).encode()
    body = (
        b'{"junk": %b, "inputs": [{"name": "FP32", "datatype": "FP32", "shape": %b, "data": %b}]}'
    )
    body %= data, b"[1, 500000]", data
    limit = 2 * (len(data) + array.nbytes)
    assert peak_bytes(lambda: http_infer.decode(MODEL.signature, body, None, None)) < limit
    assert peak_bytes(lambda: generate.encode(MODEL, "", Response({"Y": array}))) < limit


def test_many_strings_are_packed_in_little_memory():
    array = np.full(200_000, b"abcd", object)
    data = to_buffer(array)
    assert (from_buffer("X", array.dtype, array.shape, data) == array).all()
    assert peak_bytes(lambda: to_buffer(array)) < 3 * len(data)


def test_junk_in_many_arrays_is_not_kept_as_objects():
    def body(arrays, values):
        junk = dict.fromkeys(map(str, range(arrays)), [0.5] * values)
        return json.dumps({"inputs": [], "junk": junk}).encode()

    text = body(100, 5000)
    assert peak_bytes(lambda: read_http(text)) < len(text)
    assert "values outside of long arrays" in outcome(lambda: read_http(body(11_000, 100)))


def test_too_many_parameters_are_refused():
    names = map(str, range(offload.MAX_MEMBERS + 1))
    body = json.dumps({"inputs": [], "parameters": dict.fromkeys(names, 1)}).encode()
    assert "more than 100000 parameters" in outcome(lambda: read_http(body))
    data = service_pb2.ModelInferRequest(outputs=[{"name": "Y"}]).SerializeToString() * 200_000
    assert "more than 100000 parameters" in outcome(lambda: grpc_infer.parse_request(data))
