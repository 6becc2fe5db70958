"""Run Manta and Triton in turn on the same models, and print the medians as a Markdown table."""

import argparse
import shlex
import shutil
import statistics
import sys
from collections import defaultdict

from benchmarks.load import BenchmarkError, measure
from benchmarks.servers import running
from benchmarks.workloads import WORKLOADS, Workload

HOW_TO_GET = {
    "wrk": "apt-get install wrk, or brew install wrk",
    "h2load": "apt-get install nghttp2-client, or brew install nghttp2",
    "tritonserver": "it comes in NVIDIA's Triton container and in the nvidia-pytriton wheel; "
    "see docs/performance.md",
}


def row(workload: Workload, rates: dict[str, list[float]]) -> str:
    cells = [workload.title]
    for name in ("Manta", "Triton"):
        got = rates.get(name)
        spread = got and f"{statistics.median(got):,.0f} ({min(got):,.0f} to {max(got):,.0f})"
        cells.append(spread or "not run")
    share = target = ""
    if "Triton" in rates:
        ratio = statistics.median(rates["Manta"]) / statistics.median(rates["Triton"])
        share = f"{ratio:.2f}"
        if workload.target:
            target = f"{workload.target}, {'met' if ratio >= workload.target else 'MISSED'}"
    return "| " + " | ".join([*cells, share, target]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5, help="of each workload in each round")
    parser.add_argument("--only", nargs="+", choices=[workload.key for workload in WORKLOADS])
    parser.add_argument("--manta-flags", default="", help="such as '--local-link false'")
    args = parser.parse_args()

    missing = [program for program in HOW_TO_GET if not shutil.which(program)]
    for program in missing:
        print(f"{program} is not on PATH: {HOW_TO_GET[program]}", file=sys.stderr)
    if set(missing) - {"tritonserver"}:
        sys.exit(1)
    servers = {"Manta": shlex.split(args.manta_flags)} | ({} if missing else {"Triton": []})
    workloads = [each for each in WORKLOADS if not args.only or each.key in args.only]

    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(1, args.rounds + 1):
        for name, flags in servers.items():
            with running(name, flags) as ports:
                for workload in workloads:
                    rate = measure(workload, ports, args.seconds)
                    rates[workload.key][name].append(rate)
                    print(f"round {number}, {name}, {workload.key}: {rate:,.0f}/s", file=sys.stderr)

    print(f"\nRequests per second: the median of {args.rounds} rounds, and their range\n")
    print("| Workload | Manta | Triton | Share | Target |\n|---|---|---|---|---|")
    for workload in workloads:
        print(row(workload, rates[workload.key]))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
