"""Runs one target or all, and prints an input for each place where one fails."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["serve_app", "deployments"]):
    from tests.fuzz import files, requests

TARGETS = requests.TARGETS | files.TARGETS


def fuzz(name, seconds, folder):
    """It ends the process. A fault does not stop it, so that one run shows them all."""
    target, seen = TARGETS[name], set()
    corpus = folder / name
    corpus.mkdir()
    for index, sample in enumerate(target.samples):
        (corpus / str(index)).write_bytes(sample)

    def attempt(data):
        try:
            target.accepts(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (fault := (type(error), place.filename, place.lineno)) not in seen:
                seen.add(fault)
                (folder / "failed").touch()
                print(f"{name} fails on {data!r}\n{traceback.format_exc(-4)}", flush=True)

    tempfile.tempdir = str(folder)  # libFuzzer exits without Python's cleaning up.
    flags = [f"-max_total_time={seconds}", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *flags], attempt)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", default="all", choices=["all", *TARGETS])
    parser.add_argument("seconds", nargs="?", default=60, type=int, help="for each target")
    given, crashed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for name in TARGETS if given.target == "all" else [given.target]:
            print(f"Fuzzing {name}", flush=True)
            if not (child := os.fork()):
                fuzz(name, given.seconds, Path(folder))
            crashed |= os.waitpid(child, 0)[1] != 0
        return crashed or Path(folder, "failed").exists()


sys.exit(main())
