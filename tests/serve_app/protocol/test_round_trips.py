"""What one end encodes, the other decodes to the same."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tritonclient.grpc import service_pb2

from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import DATATYPES, to_buffer
from serve_app.links import wire
from serve_app.protocol import compression, generate, grpc_infer, grpc_wire, http_infer
from serve_app.storage.shared_memory.registry import RegionRegistry
from tests.fuzz.requests import EVERY_TYPE
from tests.support.in_memory import config_of, model_of
from tests.support.properties import arrays, by_value, exactly, seeded
from tests.support.repository import tensor

MODEL = model_of(EVERY_TYPE)
TEXT = st.text(max_size=4)
SCALARS = st.booleans() | st.integers(-(2**63), 2**64 - 1) | TEXT
PARAMETERS = st.dictionaries(
    TEXT, SCALARS | st.floats(allow_nan=False, allow_infinity=False), max_size=2
)


def tensors(text=False):
    named = st.lists(arrays(text), min_size=1, max_size=2)
    return named.map(lambda found: {DATATYPES[array.dtype]: array for array in found})


@seeded(60)
@given(tensors(text=True), TEXT, PARAMETERS, st.booleans())
def test_an_http_reply_read_as_a_request(sent, id, parameters, binary):
    form = http_infer.ResponseFormat(binary_by_default=binary)
    text, *data = form.encode(MODEL, id, Response(sent, parameters=parameters))
    reply = json.loads(text)
    text = json.dumps(reply | {"inputs": reply["outputs"], "outputs": None}).encode()
    length = b"%d" % len(text) if binary else None
    request, _ = http_infer.decode(
        MODEL.signature, b"".join([text, *data]), length, RegionRegistry()
    )
    same = exactly if binary else by_value
    assert same(request.inputs) == same(sent)
    assert (request.id, request.parameters) == (id, parameters)


@seeded(30)
@given(arrays().filter(lambda array: array.size and not array.dtype.hasobject))
def test_a_raw_body(array):
    given = tensor("input", "X", DATATYPES[array.dtype], [-1, array.shape[1]])
    signature = model_of(config_of(given)).signature
    request, _ = http_infer.decode(signature, to_buffer(array), b"0", RegionRegistry())
    assert exactly(request.inputs) == exactly({"X": array})


@seeded(40)
@given(tensors(text=True))
def test_a_generated_reply_read_as_a_request(sent):
    request = generate.decode(MODEL.signature, generate.encode(MODEL, "a", Response(sent)))
    assert by_value(request.inputs) == by_value({k: v.reshape(1, -1) for k, v in sent.items()})


@seeded(60)
@given(tensors(), TEXT, PARAMETERS, st.booleans(), st.sampled_from([0, 70_000]))
def test_a_grpc_reply_read_as_a_request(sent, id, parameters, typed, ballast):
    encode = grpc_infer.PLAIN.encode_typed if typed else grpc_infer.PLAIN.encode
    parts = encode(MODEL, id, Response(sent, parameters=parameters))
    reply = service_pb2.ModelInferResponse.FromString(b"".join(parts))
    message = grpc_infer.InferRequest(
        model_name="m" * ballast,  # A large message is taken apart by hand.
        id=reply.id,
        parameters=reply.parameters,
        raw_input_contents=reply.raw_output_contents,
    )
    for output in reply.outputs:
        message.inputs.add().ParseFromString(output.SerializeToString())
    parsed = grpc_infer.parse_request(message.SerializeToString())
    request, _ = grpc_infer.decode(MODEL.signature, *parsed, RegionRegistry())
    same = by_value if typed else exactly
    assert same(request.inputs) == same(sent)
    assert (request.id, request.parameters) == (id, parameters)


@pytest.mark.parametrize("length", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21 - 1, 2**21])
def test_a_field_is_written_and_read_as_by_protobuf(length):
    data = bytes(length)
    reply = service_pb2.ModelInferResponse(raw_output_contents=[data])
    assert grpc_wire.field_start(grpc_wire.RAW_OUTPUT, length) + data == reply.SerializeToString()
    request = grpc_infer.InferRequest(raw_input_contents=[data, b"a"])
    assert grpc_wire.without_raw_inputs(request.SerializeToString()) == (b"", [data, b"a"])


@seeded(30)
@given(st.sampled_from(list(compression.CODINGS)), st.lists(st.binary(), max_size=3))
def test_compression_up_to_the_limit_and_no_further(coding, parts):
    data, body = b"".join([*parts, b"a"]), b"".join(compression.compress(coding, [*parts, b"a"]))
    assert compression.decompress(coding, body, len(data)) == data
    for wrong, limit in ((body, len(data) - 1), (body[:-1], len(data)), (body + b"a", len(data))):
        with pytest.raises(RequestError):
            compression.decompress(coding, wrong, limit)


@seeded(40)
@given(tensors(), TEXT, PARAMETERS, st.integers(0, 2**64 - 1), st.sampled_from(Code))
def test_a_frame_of_a_link(sent, text, parameters, number, code):
    request = Request({}, ("Y",), text, parameters, {"X": parameters}, text or number, 3, number)
    request = replace(request, timeout_us=5, callers=(text,), root_request_id=7, trace="t")
    frame = wire.Frame()
    frame.add_request(1, replace(request, inputs=sent), standby=False)
    frame.add_response(2, Response(sent, RequestError(text, code), parameters, final=False))
    _, (submit, reply) = wire.decode_frame(frame.encode(0))
    got, response = wire.read_request(submit, []), wire.read_response(reply, [], None)
    assert exactly(got.inputs) == exactly(response.outputs) == exactly(sent)
    assert repr(replace(got, inputs={})) == repr(request)
    assert (str(response.error), response.error.code) == (text, code)
    assert (response.parameters, response.final) == (parameters, False)
