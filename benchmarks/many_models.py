"""The time and memory that each model costs: `python -m benchmarks.many_models [COUNT]`."""

import http.client
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.servers import DIGITS, running

MB = 2**20


def measure(count: int) -> tuple[float, float, float]:
    """Seconds until it is ready, its memory, and the cores that it uses while idle."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            config = shutil.copytree(DIGITS / "digits", Path(folder, f"m{number}")) / "config.pbtxt"
            config.write_text(config.read_text().replace('"digits"', f'"m{number}"'))
        with running("Manta", Path(folder)) as (ports, _, took):
            for number in range(count):
                _check(ports.http, f"m{number}")
            processes = psutil.Process().children(recursive=True)
            # The proportional set size counts a shared page once in all.
            memory = sum(process.memory_full_info().pss for process in processes) / MB
            before = _cpu_seconds(processes)
            time.sleep(10)
            return took, memory, (_cpu_seconds(processes) - before) / 10


def _check(port: int, model: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", f"/v2/models/{model}/generate", f'{{"pixels": {[0] * 64}}}')
    answer = connection.getresponse()
    if answer.status != 200:
        raise SystemExit(f"{model} answered {answer.read()!r}")


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running())


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    one, many = measure(1), measure(count)
    each = tuple((b - a) / (count - 1) for a, b in zip(one, many, strict=True))
    for title, (seconds, memory, cores) in {"1": one, str(count): many, "each more": each}.items():
        print(
            f"{title:>10}: ready in {seconds:.1f} s, {memory:.0f} MB, {cores:.3f} cores when idle"
        )


if __name__ == "__main__":
    main()
