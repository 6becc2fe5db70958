"""`grpc.aio` with handlers that only add and subtract, or echo."""

import sys

import grpc
import numpy as np
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc


def answer(request, reply):
    if len(request.inputs) == 1:
        reply.outputs.add(name="Y", datatype="FP32", shape=request.inputs[0].shape)
        reply.raw_output_contents.append(request.raw_input_contents[0])
        return reply
    a, b = (np.frombuffer(raw, np.float32) for raw in request.raw_input_contents)
    for name, value in (("SUM", a + b), ("DIFF", a - b)):
        reply.outputs.add(name=name, datatype="FP32", shape=(1, len(value)))
        reply.raw_output_contents.append(value.tobytes())
    return reply


class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
    async def ModelInfer(self, request, context):
        return answer(request, service_pb2.ModelInferResponse())

    async def ModelStreamInfer(self, requests, context):
        async for request in requests:
            reply = service_pb2.ModelStreamInferResponse()
            answer(request, reply.infer_response)
            yield reply


async def main():
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main())
