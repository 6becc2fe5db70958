"""Run Manta and its peers in turn on the same models, and print the medians as a Markdown table."""

import argparse
import contextlib
import itertools
import platform
import shlex
import shutil
import sys
import sysconfig
from collections import defaultdict
from statistics import median

from benchmarks import minilm
from benchmarks.load import BenchmarkError, Measured, measure
from benchmarks.servers import DIGITS, PROGRAMS, Running, paused, repository, running
from benchmarks.workloads import (
    BY_CALLS,
    BY_KEY,
    IN_INGRESS,
    MANTA,
    NO_CONFIG,
    NO_RAY,
    OVER_TCP,
    TRITON,
    WITH_HAPROXY,
    WORKLOADS,
    Workload,
)

HOW_TO_GET = {
    "wrk": "apt-get install wrk, or brew install wrk",
    "h2load": "apt-get install nghttp2-client, or brew install nghttp2",
    "tritonserver": "it comes in NVIDIA's Triton container and in the nvidia-pytriton wheel; "
    "see docs/performance.md",
    "mlserver": "pipx install mlserver",
}
_COLUMNS = (TRITON, MANTA, IN_INGRESS)

Results = dict[str, list[Measured]]
"""Of one workload, by server."""


def rate_cell(measured: list[Measured]) -> str:
    return f"{median(each.rate for each in measured):,.0f}" if measured else ""


def share_cell(ours: list[Measured], theirs: list[Measured]) -> str:
    """The median of the rounds' ratios, and their range. With no `theirs`, the rate."""
    if not (ours and theirs):
        return rate_cell(ours)
    shares = [a.rate / b.rate for a, b in zip(ours, theirs, strict=True)]
    return f"{median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"


def row(workload: Workload, results: Results) -> str:
    def other(name: str) -> str:
        if name in (OVER_TCP, BY_CALLS, NO_CONFIG, "ONNX Runtime"):
            return f"{name} {share_cell(results[name], results[MANTA])} of Manta"
        return f"{name} {share_cell(results[name], results[TRITON])}"

    shares = [share_cell(results[name], results[TRITON]) for name in _COLUMNS[1:]]
    others = "; ".join(other(name) for name in workload.others if results[name])
    cpu_us = ([each.cpu_us for each in results[name]] for name in _COLUMNS)
    cpu = " / ".join(f"{median(each):,.0f}" if each else "-" for each in cpu_us)
    return f"| {' | '.join([workload.title, rate_cell(results[TRITON]), *shares, others, cpu])} |"


class Field:
    """One model's servers. Each runs until its last workload, and is paused for the others.

    So a server's turn comes seconds after its peer's, before the machine's speed has drifted.
    """

    def __init__(self, workloads: list[Workload], absent: set[str], manta_flags: list[str]) -> None:
        self._plan: dict[str, list[Workload]] = defaultdict(list)
        for workload in workloads:
            for name in workload.servers:
                if name not in absent:
                    self._plan[name].append(workload)
        self._manta_flags = manta_flags
        self._stacks: dict[str, contextlib.ExitStack] = {}
        self._servers: dict[str, Running] = {}

    def run(self, workload: Workload, rounds: int, seconds: int) -> Results:
        names = [name for name, share in self._plan.items() if workload in share]
        for name in names:
            if name not in self._servers and name != "ONNX Runtime":
                self._start(name)
        results: Results = defaultdict(list)
        for _ in range(rounds):
            for name in names:
                with paused(server for other, server in self._servers.items() if other != name):
                    results[name].append(self._measure(name, workload, seconds))
        self.close([name for name in names if self._plan[name][-1] is workload])
        return results

    def _start(self, name: str) -> None:
        stack = self._stacks[name] = contextlib.ExitStack()
        models = stack.enter_context(repository(name, {each.model for each in self._plan[name]}))
        flags = self._manta_flags if name.startswith("Manta") else []
        self._servers[name] = stack.enter_context(running(name, models, flags))

    def _measure(self, name: str, workload: Workload, seconds: int) -> Measured:
        if name == "ONNX Runtime":
            length = workload.cases()[0][0]["input_ids"].size
            return Measured(minilm.direct(length, seconds * workload.longer))
        server, cpu_s = self._servers[name], []
        try:
            measured = measure(
                workload, server.ports, seconds, lambda: cpu_s.append(server.cpu_s())
            )
        except Exception as error:
            server.log.seek(0)
            raise BenchmarkError(f"{name}: {error}\nIts log:\n{server.log.read()}") from error
        requests = measured.rate * seconds * workload.longer
        return measured._replace(cpu_us=1e6 * (cpu_s[1] - cpu_s[0]) / requests)

    def close(self, names: list[str] | None = None) -> None:
        for name in self._stacks.keys() & (self._plan if names is None else names):
            self._servers.pop(name, None)
            self._stacks.pop(name).close()


def start_up(name: str) -> float:
    with running(name, DIGITS) as server:
        return server.start_s


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="of each workload in each round")
    parser.add_argument("--only", nargs="+", choices=[*BY_KEY, "start"])
    parser.add_argument("--without", nargs="+", default=[], metavar="SERVER", help="leave out")
    parser.add_argument("--manta-flags", default="", help="such as '--local-link false'")
    parser.add_argument(
        "--haproxy", action="store_true", help="add Ray Serve's HAProxy, on every interface"
    )
    args = parser.parse_args()

    missing = {program for program in HOW_TO_GET if not shutil.which(program)}
    for program in sorted(missing):
        print(f"{program} is not on PATH: {HOW_TO_GET[program]}", file=sys.stderr)
    if missing - set(PROGRAMS.values()):
        sys.exit(1)
    workloads = [each for each in WORKLOADS if not args.only or each.key in args.only]
    absent = {name for name, program in PROGRAMS.items() if program in missing} | {*args.without}

    if not args.haproxy:
        absent.add(WITH_HAPROXY)

    optimised = "--enable-optimizations" in sysconfig.get_config_var("CONFIG_ARGS")
    print(f"Python {platform.python_version()}, built {'with' if optimised else 'WITHOUT'} PGO")
    print(f"Shares of Triton's rate: the median of {args.rounds} rounds, and their range\n")
    titles = ["Workload", "Triton, requests/s", "Manta", "`pool: ingress`", "Others"]
    titles.append("CPU for each request, µs: Triton / Manta / `pool: ingress`")
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|", flush=True)
    tails = {}
    for _, alike in itertools.groupby(workloads, lambda workload: workload.model):
        field = Field(group := list(alike), absent, shlex.split(args.manta_flags))
        with contextlib.closing(field):
            for workload in group:
                results = field.run(workload, args.rounds, args.seconds)
                if workload.key == "json-64":
                    tails = {name: median(x.p99_ms for x in got) for name, got in results.items()}
                print(row(workload, results), flush=True)
    for name, p99_ms in tails.items():
        print(f"\np99 with 64 JSON clients, {name}: {p99_ms:.1f} ms", end="")
    if not args.only or "start" in args.only:
        print("\n\nSeconds from the command to the first answer")
        for name in ("Manta", NO_RAY, "Ray Serve"):
            print(f"{name}: {median(start_up(name) for _ in range(3)):.1f}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
