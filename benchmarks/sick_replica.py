"""One of two idempotent replicas falls sick under load: `python -m benchmarks.sick_replica`.

Arguments are passed on to `manta serve`.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.load import Ports
from benchmarks.overload import Ask, over_http
from benchmarks.servers import repository, running

CLIENTS = 8
_PATIENCE_S = 90


async def until_replaced(ask: Ask, fault: Callable[[int], object]) -> str:
    """Keep the clients busy, cause the fault, and go on until a third process has answered."""
    pids: set[int] = set()
    latencies, failures, stop = [], [], asyncio.Event()

    async def client() -> None:
        while not stop.is_set():
            sent, answer = time.monotonic(), await ask("slow")
            if answer is None:
                failures.append(sent)
            else:
                latencies.append(time.monotonic() - sent)
                pids.add(int(np.frombuffer(answer, np.float32)[0]))

    async with asyncio.timeout(2 * _PATIENCE_S), asyncio.TaskGroup() as clients:
        for _ in range(CLIENTS):
            clients.create_task(client())
        await asyncio.sleep(3)
        fault(min(pids))
        began, before = time.monotonic(), len(latencies)
        while len(pids) < 3:
            await asyncio.sleep(0.05)
        replaced_s = time.monotonic() - began
        rate = (len(latencies) - before) / replaced_s
        stop.set()
    late = f"{sum(each > 2 for each in latencies)}, the slowest in {max(latencies):.1f} s"
    return f"{len(failures)} | {late} | {before / 3:.0f}, then {rate:.0f} | {replaced_s:.0f} s"


async def run_faults(ports: Ports, folder: Path) -> None:
    faults: dict[str, Callable[[int], object]] = {
        "Killed": lambda pid: os.kill(pid, signal.SIGKILL),
        "Fails every request": lambda pid: (folder / f"{pid}.fails").touch(),
        "Blocks in `execute`": lambda pid: (folder / f"{pid}.blocks").touch(),
        "Stopped by `SIGSTOP`": lambda pid: os.kill(pid, signal.SIGSTOP),
    }
    print("| One replica | Failed | Took over 2 s | Answers a second | Replacement serves after |")
    print("|---" * 5 + "|")
    for title, fault in faults.items():
        print(f"| {title} | {await until_replaced(over_http(ports, _PATIENCE_S), fault)} |")


def main() -> None:
    with repository("Manta", ["slow"]) as models:
        options = "{num_replicas: 2, idempotent: true, copy_files: false}"  # It looks for markers.
        (models / "slow/serve.yaml").write_text(options)
        with running("Manta", models, sys.argv[1:]) as server:
            uvloop.run(run_faults(server.ports, models / "slow"))


if __name__ == "__main__":
    main()
