"""Run Manta and its peers in turn on the same models, and print the medians as a Markdown table."""

import argparse
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks import minilm
from benchmarks.load import BenchmarkError, Measured, measure
from benchmarks.servers import DIGITS, PROGRAMS, repository, running
from benchmarks.workloads import BY_KEY, WORKLOADS, Workload

HOW_TO_GET = {
    "wrk": "apt-get install wrk, or brew install wrk",
    "h2load": "apt-get install nghttp2-client, or brew install nghttp2",
    "tritonserver": "it comes in NVIDIA's Triton container and in the nvidia-pytriton wheel; "
    "see docs/performance.md",
    "mlserver": "pipx install mlserver",
}
COLUMNS = ("Triton", "MLServer", "Ray Serve")
START_TARGET_S = 8

Results = dict[str, list[Measured]]
"""Of one workload, by server."""


def cell(measured: list[Measured]) -> str:
    rates = [each.rate for each in measured]
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})" if rates else ""


def row(workload: Workload, results: Results) -> str:
    ours = results[workload.manta]
    peer = workload.target.peer if workload.target else "Triton"
    share = verdict = ""
    if theirs := results[peer]:
        ratio = median(each.rate for each in ours) / median(each.rate for each in theirs)
        share = f"{ratio:.2f} of {peer}" + ("" if peer in COLUMNS else f"'s {cell(theirs)}")
        if workload.target:
            times = workload.target.times
            verdict = f"{times:g}, {'met' if ratio >= times else '**missed**'}"
    cells = [workload.title, cell(ours), *(cell(results[name]) for name in COLUMNS), share, verdict]
    return "| " + " | ".join(cells) + " |"


def run_on(
    name: str, workloads: list[Workload], seconds: int, flags: list[str]
) -> Iterator[tuple[Workload, Measured]]:
    if name == "ONNX Runtime":
        for workload in workloads:
            length = workload.cases()[0][0]["input_ids"].size
            yield workload, Measured(minilm.direct(length, seconds))
        return
    with (
        repository(name, {workload.model for workload in workloads}) as models,
        running(name, models, flags if name.startswith("Manta") else []) as server,
    ):
        for workload in workloads:
            yield workload, measure(workload, server.ports, seconds)


def start_up(name: str) -> float:
    with running(name, DIGITS) as server:
        return server.start_s


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5, help="of each workload in each round")
    parser.add_argument("--only", nargs="+", choices=[*BY_KEY, "start"])
    parser.add_argument("--without", nargs="+", default=[], metavar="SERVER", help="leave out")
    parser.add_argument("--manta-flags", default="", help="such as '--local-link false'")
    args = parser.parse_args()

    missing = {program for program in HOW_TO_GET if not shutil.which(program)}
    for program in sorted(missing):
        print(f"{program} is not on PATH: {HOW_TO_GET[program]}", file=sys.stderr)
    if missing - set(PROGRAMS.values()):
        sys.exit(1)
    workloads = [each for each in WORKLOADS if not args.only or each.key in args.only]
    plan: dict[str, list[Workload]] = defaultdict(list)
    for workload in workloads:
        for name in (workload.manta, *workload.peers):
            if PROGRAMS.get(name) not in missing and name not in args.without:
                plan[name].append(workload)

    results: dict[str, Results] = defaultdict(lambda: defaultdict(list))
    for number in range(1, args.rounds + 1):
        for name, share in plan.items():
            for workload, got in run_on(name, share, args.seconds, shlex.split(args.manta_flags)):
                results[workload.key][name].append(got)
                print(f"round {number}, {name}, {workload.key}: {got.rate:,.0f}/s", file=sys.stderr)

    print(f"\nRequests per second: the median of {args.rounds} rounds, and their range\n")
    print(f"| Workload | Manta | {' | '.join(COLUMNS)} | Share | Target |\n" + "|---" * 7 + "|")
    for workload in workloads:
        print(row(workload, results[workload.key]))
    for name, measured in results["json-64"].items():
        if measured:
            print(f"\np99 of json-64, {name}: {median(x.p99_ms for x in measured):.1f} ms", end="")
    if not args.only or "start" in args.only:
        print(f"\n\nSeconds from the command to the first answer; the target is {START_TARGET_S}")
        for name in ("Manta", "Ray Serve"):
            print(f"{name}: {median(start_up(name) for _ in range(args.rounds)):.1f}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
