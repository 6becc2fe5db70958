"""The bare handler on Granian, whose HTTP/2 is Rust's hyper: `python -m` this, with it on PATH.

Granian cannot send trailers, so no gRPC client would take these answers. They show what such a
server could reach.
"""

import contextlib
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from tritonclient.grpc import service_pb2

from benchmarks.peers.bare_grpc import answer


async def app(scope, proto):
    request = service_pb2.ModelInferRequest.FromString((await proto())[5:])
    reply = answer(request, service_pb2.ModelInferResponse()).SerializeToString()
    headers = [("content-type", "application/grpc")]
    proto.response_bytes(200, headers, struct.pack(">BI", 0, len(reply)) + reply)


def main():
    from benchmarks.load import grpc_request, h2load, measure
    from benchmarks.servers import free_ports, running
    from benchmarks.workloads import BY_KEY

    workload, ports = BY_KEY["grpc-64"], free_ports()
    size = answer(grpc_request(workload, workload.cases()[0][0]), service_pb2.ModelInferResponse())
    options = f"--interface rsgi --http 2 --port {ports.grpc} --no-log {__spec__.name}:app"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(
            stack.enter_context(subprocess.Popen(["granian", *options.split()])).terminate
        )
        bare = stack.enter_context(running("grpc.aio", folder))
        time.sleep(3)
        for _ in range(3):
            native = h2load(workload, ports, 3, [size.ByteSize()], folder).rate
            print(
                f"Granian {native:,.0f}/s, grpc.aio {measure(workload, bare.ports, 3).rate:,.0f}/s"
            )


if __name__ == "__main__":
    main()
