"""CPU time for each request, and how it grows: `python -m benchmarks.costs`."""

import contextlib
import shutil
import time
import timeit
from dataclasses import replace
from functools import partial

import psutil

from benchmarks.load import measure
from benchmarks.servers import Running, repository, running
from benchmarks.workloads import BY_KEY, Workload, echo
from serve_app.config.model_config import ModelConfig
from serve_app.core.messages import Response
from serve_app.core.model_id import ModelId
from serve_app.telemetry.recorder import Recorder, RequestCounter

SECONDS = 4
COPIES = ("", *map(str, range(2, 11)))


def workloads() -> dict[str, Workload]:
    small, large = BY_KEY["json-64"], replace(BY_KEY["600kb"], clients=4)
    return {
        **{f"Small, HTTP JSON, {n} clients": replace(small, clients=n) for n in (6, 64, 640)},
        "The same, 64 clients over 10 models": replace(small, copies=COPIES),
        "Small, gRPC, 64 in flight": BY_KEY["grpc-64"],
        **{
            f"{size // 1000:,} KB in and out, binary HTTP, 4 clients": replace(
                large, cases=echo(size)
            )
            for size in (16_000, 160_000, 1_600_000, 16_000_000)
        },
    }


def cpu_seconds(server: Running) -> tuple[float, float]:
    """Of the ingress, and of all the models' replicas."""
    ingress = replicas = 0.0
    for process in server.process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title, used = " ".join(process.cmdline()), sum(process.cpu_times()[:2])
            ingress += used * (":ingress" in title)
            replicas += used * ("ServeReplica" in title and "~" in title)
    return ingress, replicas


def counting_us() -> float:
    """What statistics and metrics add to a request. They cannot be turned off to compare."""
    meter = RequestCounter(Recorder(), ModelId("addsub"), 1, ModelConfig())
    response = Response(timing=(1e-3, 1e-5, 1e-4, 1e-5, ""))
    count, seconds = timeit.Timer(
        lambda: partial(meter.finished, id, 1, time.monotonic())(response)
    ).autorange()
    return 1e6 * seconds / count


def main() -> None:
    print(f"Counting a request: {counting_us():.1f} µs\n")
    with repository("Manta", ["addsub", "identity"]) as models:
        for suffix in COPIES[1:]:
            shutil.copytree(models / "addsub", models / f"addsub{suffix}")
        with running("Manta", models) as server:
            before = cpu_seconds(server)
            time.sleep(SECONDS)
            idle = [b - a for a, b in zip(before, cpu_seconds(server), strict=True)]
            print("| Workload | Requests/s | Ingress, µs | Replica, µs |\n|---|---|---|---|")
            for title, workload in workloads().items():
                seen: list[tuple[float, float]] = []
                note = lambda seen=seen: seen.append(cpu_seconds(server))  # noqa: E731
                rate = measure(workload, server.ports, SECONDS, note).rate
                used = (b - a - c for a, b, c in zip(*seen, idle, strict=True))
                cells = [rate, *(1e6 * each / (rate * SECONDS) for each in used)]
                print(f"| {title} | " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |")


if __name__ == "__main__":
    main()
