"""grpc_typed_replies, through tritonclient's stubs."""

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from tests.support.repository import io

CONTENTS = {
    "BOOL": ("bool_contents", [True, False]),
    **{f"INT{n}": ("int_contents", [-(2 ** (n - 1)), 1]) for n in (8, 16, 32)},
    **{f"UINT{n}": ("uint_contents", [2**n - 1, 0]) for n in (8, 16, 32)},
    "INT64": ("int64_contents", [-(2**63), 1]),
    "UINT64": ("uint64_contents", [2**64 - 1, 0]),
    **dict.fromkeys(("FP16", "BF16", "FP32"), ("fp32_contents", [-1.5, np.inf])),
    "FP64": ("fp64_contents", [0.1, 1e300]),
    "BYTES": ("bytes_contents", [b"\xff\0", b""]),
}


@pytest.fixture
def stub(repo, serve):
    repo.echo()
    body = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for n in range(3):
                sender.send(reply(Y=np.int32([n])))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    repo.python("count", io() + "model_transaction_policy { decoupled: true }", body)
    with grpc.insecure_channel(f"127.0.0.1:{serve(grpc_typed_replies=True).grpc_port}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def echo(*datatypes):
    message = pb.ModelInferRequest(model_name="echo")
    for name in datatypes:
        message.inputs.add(name=name, datatype=name, shape=[1, 2], contents=dict([CONTENTS[name]]))
    return message


def test_every_datatype_alone_and_on_a_stream(stub):
    message = echo(*CONTENTS)
    (streamed,) = stub.ModelStreamInfer(iter([message]))
    for reply in (stub.ModelInfer(message), streamed.infer_response):
        assert not reply.raw_output_contents
        got = {each.datatype: (each.shape, each.contents) for each in reply.outputs}
        assert got == {each.datatype: (each.shape, each.contents) for each in message.inputs}


def test_classes_are_typed_too(stub):
    message = echo("INT8")
    message.outputs.add(name="out_INT8").parameters["classification"].int64_param = 1
    assert stub.ModelInfer(message).outputs[0].contents.bytes_contents == [b"1:1"]


def test_a_decoupled_model_answers_a_raw_request(stub):
    message = pb.ModelInferRequest(model_name="count", raw_input_contents=[bytes(4)])
    message.inputs.add(name="X", datatype="INT32", shape=[1])
    replies = [each.infer_response for each in stub.ModelStreamInfer(iter([message]))]
    assert [each.outputs[0].contents.int_contents for each in replies] == [[0], [1], [2]]


def test_a_wrong_shape_is_still_refused(stub):
    message = echo("INT8")
    message.inputs[0].shape[:] = [2]
    with pytest.raises(grpc.RpcError, match="has shape"):
        stub.ModelInfer(message)
