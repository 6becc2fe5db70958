"""A model at ten times its capacity: `python -m benchmarks.overload`.

Requests are sent by the clock, whether or not the earlier ones have been answered.
"""

import asyncio
import re
import statistics
import time
from collections import defaultdict

import uvloop

from benchmarks.load import measure
from benchmarks.servers import Running, repository, running
from benchmarks.workloads import Workload, echo

SECONDS = 30
BUSY = Workload("busy", "", "busy", echo(64), "json", 4)
_PROBES_A_SECOND = 10


def _infer(model: str) -> bytes:
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nInference-Header-Content-Length: 0\r\n"
    return f"{head}Content-Length: 64\r\n\r\n".encode() + bytes(64)


class Sender:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self.times: dict[tuple[str, int], list[float]] = defaultdict(list)

    async def _send(self, title: str, request: bytes) -> None:
        began = time.monotonic()
        ends = self._idle.pop() if self._idle else None
        reader, writer = ends or await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"Content-Length: (\d+)\r\nConn", head)[1]))
        self._idle.append((reader, writer))
        self.times[title, int(head.split()[1])].append(time.monotonic() - began)

    async def keep_sending(self, title: str, request: bytes, rate: float) -> None:
        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for number in range(round(rate * SECONDS)):
                await asyncio.sleep(began + number / rate - time.monotonic())
                tasks.create_task(self._send(title, request))


async def _memory(server: Running) -> list[int]:
    family = server.process.children(recursive=True)
    ours = [each for each in family if "ServeReplica" in " ".join(each.cmdline())]
    readings = []
    for _ in range(5):
        await asyncio.sleep(SECONDS / 5)
        readings.append(sum(each.memory_info().rss for each in ours) // 2**20)
    return readings


async def flood(server: Running, best: float) -> None:
    sender = Sender(server.ports.http)
    *_, memory = await asyncio.gather(
        sender.keep_sending("flooded model", _infer("busy"), 10 * best),
        sender.keep_sending("other model", _infer("identity"), _PROBES_A_SECOND),
        sender.keep_sending("health", b"GET /v2/health/ready HTTP/1.1\r\n\r\n", _PROBES_A_SECOND),
        _memory(server),
    )
    for (title, status), times in sorted(sender.times.items()):
        p99_ms = 1000 * statistics.quantiles(times * 2, n=100, method="inclusive")[-1]
        print(f"{title}, status {status}: {len(times) / SECONDS:.1f}/s, p99 {p99_ms:.1f} ms")
    print(f"memory of the server's replicas, every {SECONDS / 5:g} s: {memory} MB")


def main() -> None:
    with repository("Manta", ["busy", "identity"]) as models, running("Manta", models) as server:
        best = measure(BUSY, server.ports, 5).rate
        print(f"best throughput: {best:.1f}/s")
        uvloop.run(flood(server, best))
        print(f"afterwards: {measure(BUSY, server.ports, 5).rate:.1f}/s")


if __name__ == "__main__":
    main()
