"""Plot latency against throughput: `python -m benchmarks.curve docs/latency.png`."""

import contextlib
import sys
from collections import defaultdict
from dataclasses import replace
from statistics import median

from matplotlib import pyplot, ticker

from benchmarks.load import Measured, measure
from benchmarks.servers import paused, repository, running
from benchmarks.workloads import BY_KEY, IN_INGRESS, MANTA, TRITON

CLIENTS = (1, 4, 16, 64, 256)
ROUNDS, SECONDS = 3, 1


def main() -> None:
    got: dict[tuple[str, int], list[Measured]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                running(name, stack.enter_context(repository(name, ["addsub"])))
            )
            for name in (MANTA, IN_INGRESS, TRITON)
        }
        for clients in CLIENTS * ROUNDS:
            for name, server in servers.items():
                workload = replace(BY_KEY["json-64"], clients=clients)
                with paused(other for other in servers.values() if other is not server):
                    got[name, clients].append(measure(workload, server.ports, SECONDS))
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name in servers:
        rounds = [got[name, n] for n in CLIENTS]
        points = [(median(x.rate for x in at), median(x.p99_ms for x in at)) for at in rounds]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for clients, point in zip(CLIENTS, points, strict=True):
            axes.annotate(str(clients), point, xytext=(6, -10), textcoords="offset points")
    axes.margins(0.1)
    axes.set(xlabel="Requests per second", ylabel="p99 latency, ms", yscale="log", xlim=(0, None))
    axes.set_title("Add and subtract, HTTP JSON; each point has its number of clients")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[1], dpi=110)


if __name__ == "__main__":
    main()
