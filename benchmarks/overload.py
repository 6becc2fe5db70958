"""A model of 20 ms with more requests than it can answer: `python -m benchmarks.overload`.

Requests are sent by the clock, and each client gives up after 2 s. All settings are the defaults.
"""

import asyncio
import re
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np
import tritonclient.grpc.aio as triton_grpc
import uvloop
from tritonclient.utils import InferenceServerException

from benchmarks.load import Ports
from benchmarks.servers import repository, running

SECONDS = 15
PATIENCE_S = 2
_PROBES_A_SECOND = 10

Ask = Callable[[str], Awaitable[bytes | None]]
"""Sends a model one request. Gives its output, or None if it failed or came too late."""


def over_http(ports: Ports, patience_s: float = PATIENCE_S) -> Ask:
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(model: str) -> bytes | None:
        ends = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", ports.http)
        reader, writer = ends
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nInference-Header-Content-Length: 0\r\n"
        writer.write(f"{head}Content-Length: 4\r\n\r\n".encode() + bytes(4))
        try:
            async with asyncio.timeout(patience_s):
                reply = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(
                    int(re.search(rb"\nContent-Length: (\d+)", reply)[1])
                )
        except TimeoutError:
            writer.close()
            return None
        idle.append(ends)
        return body[-4:] if reply.split()[1] == b"200" else None

    return ask


def over_grpc(ports: Ports) -> Ask:
    client = triton_grpc.InferenceServerClient(f"127.0.0.1:{ports.grpc}")
    x = triton_grpc.InferInput("X", [1], "FP32").set_data_from_numpy(np.float32([0]))

    async def ask(model: str) -> bytes | None:
        try:
            result = await client.infer(model, [x], client_timeout=PATIENCE_S)
        except InferenceServerException:
            return None
        return result.as_numpy("Y").tobytes()

    return ask


async def capacity(ask: Ask, seconds: float = 3) -> float:
    """The answers a second that four clients get, each waiting for its last."""

    async def client() -> int:
        count = 0
        while time.monotonic() < began + seconds:
            count += await ask("slow") is not None
        return count

    began = time.monotonic()
    return sum(await asyncio.gather(*(client() for _ in range(4)))) / (time.monotonic() - began)


async def answered(ask: Ask, model: str, rate: float) -> list[float]:
    """The latencies of the requests that were answered in time, and while requests were sent."""
    latencies, began = [], time.monotonic()

    async def send() -> None:
        sent = time.monotonic()
        if await ask(model) is not None and time.monotonic() < began + SECONDS:
            latencies.append(time.monotonic() - sent)

    async with asyncio.TaskGroup() as tasks:
        for number in range(round(rate * SECONDS)):
            await asyncio.sleep(began + number / rate - time.monotonic())
            tasks.create_task(send())
    return latencies


async def flood(ports: Ports) -> None:
    print("| Protocol | Load | Answers in time, of capacity | p99 of another model |")
    print("|---" * 4 + "|")
    for protocol, ask in {"HTTP": over_http(ports), "gRPC": over_grpc(ports)}.items():
        for load in (1.5, 10):
            best = await capacity(ask)
            flooded, other = await asyncio.gather(
                answered(ask, "slow", load * best), answered(ask, "identity", _PROBES_A_SECOND)
            )
            share, p99_s = len(flooded) / SECONDS / best, statistics.quantiles(other, n=100)[-1]
            print(f"| {protocol} | {load:g} times | {share:.0%} | {1000 * p99_s:.0f} ms |")
            await asyncio.sleep(6)  # Until the server has forgotten these clients.


def main() -> None:
    with repository("Manta", ["slow", "identity"]) as models, running("Manta", models) as server:
        uvloop.run(flood(server.ports))


if __name__ == "__main__":
    main()
