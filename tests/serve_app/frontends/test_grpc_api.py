import json

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import InferResult, service_pb2_grpc
from tritonclient.grpc import service_pb2 as pb

from tests.support.client import Gate, until


@pytest.fixture
def channel(client):
    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        yield channel


@pytest.fixture
def infer(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer


def typed(datatype, raw=(), **contents):
    x = {"name": datatype, "datatype": datatype, "shape": [1, 2], "contents": contents}
    return pb.ModelInferRequest(model_name="echo", inputs=[x], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT64", "int64_contents", [-(2**63), 1]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP16", "fp32_contents", [0.5, 2]),
        ("BF16", "fp32_contents", [0.5, 2]),
        ("FP32", "fp32_contents", [0.5, np.inf]),
        ("FP64", "fp64_contents", [0.1, 2]),
        ("BYTES", "bytes_contents", [b"", b"\xff"]),
    ],
)
def test_typed_contents(infer, datatype, field, values):
    result = InferResult(infer(typed(datatype, **{field: values})))
    assert result.as_numpy(f"out_{datatype}").tolist() == [values]


@pytest.mark.parametrize(
    ("message", "says"),
    [
        (typed("INT8", int_contents=[1, 128]), "cannot hold"),
        (typed("INT8", int_contents=[1]), "has 1 values"),
        (typed("INT8", fp32_contents=[1, 2]), "belong in int_contents"),
        (typed("INT8", [b"ab"], int_contents=[1, 2]), "both"),
        (typed("INT8", [b"ab", b"cd"]), "2 raw_input_contents for 1"),
        (typed("INT8", [b"a"]), "has 1 bytes"),
        (pb.ModelInferRequest(model_name="echo", parameters={"p": {}}), "'p'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_contents(infer, message, says):
    with pytest.raises(grpc.RpcError) as error:
        infer(message)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT and says in error.value.details()


def test_bytes_that_are_no_message(channel):
    with pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_unsigned_parameters_on_the_request_and_on_tensors(infer):
    parameters = {"u": {"uint64_param": 2**64 - 1}, "no": {"bool_param": False}}
    x = {"name": "X", "datatype": "INT32", "shape": [0], "parameters": parameters}
    reply = infer(pb.ModelInferRequest(model_name="seen", inputs=[x], parameters=parameters))
    seen = json.loads(InferResult(reply).as_numpy("Y").item())
    assert seen["parameters"] == seen["of_input"] == {"u": 2**64 - 1, "no": False}


def test_messages_are_not_held_to_the_http_limit(client):
    array = np.ones((1, 80 * 2**20), np.uint8)
    assert client.infer("echo", {"UINT8": array})["out_UINT8"].shape == array.shape


def test_a_cancelled_call_leaves_the_queue(client, infer, tmp_path):
    gate = Gate(tmp_path / "gate")
    running = gate.enter(client)
    x = {"name": "X", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [b""]}}
    call = infer.future(pb.ModelInferRequest(model_name="gated", inputs=[x]))
    until(lambda: client.server.queued("gated") == 1)
    call.cancel()
    until(lambda: client.server.queued("gated") == 0)
    gate.open()
    running.result()


def test_the_standard_health_service(channel):
    health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
    assert health.Check(health_pb2.HealthCheckRequest()).status == serving
    assert next(health.Watch(health_pb2.HealthCheckRequest())).status == serving
    with pytest.raises(grpc.RpcError) as error:
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    assert error.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "inference.GRPCInferenceService" in database.get_services()
    assert database.FindFileContainingSymbol("inference.ModelInferRequest").package == "inference"
