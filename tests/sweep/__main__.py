"""`python -m tests.sweep [MODULE ...] [--only REGEX]`. It fails if any outcome is wrong."""

import argparse
import contextlib
import logging
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from serve_app.core.log import logger
from tests.sweep.case import EQUAL, NOT_BUILT, REFUSED, WRONG, Sweep
from tests.sweep.families import MODULES, cases_of

KINDS = (EQUAL, REFUSED, WRONG, NOT_BUILT)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep")
    parser.add_argument("modules", nargs="*", help=f"of {', '.join(MODULES)}; by default all")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    given = parser.parse_args()
    logger.setLevel(logging.CRITICAL)
    cases = [case for module in given.modules or MODULES for case in cases_of(module)]
    counts = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Sweep(Path(folder))) as sweep:
        for case in cases:
            if re.search(given.only, str(case)):
                began = time.monotonic()
                kind, detail = sweep.run(case)
                counts[case.family][kind] += 1
                took_s, detail = time.monotonic() - began, " ".join(detail.split())[:400]
                print(f"{kind:16}{took_s:5.1f} s  {case}  {detail}", flush=True)
    print(f"\n| Models | {' | '.join(KINDS)} |\n|{'---|' * (len(KINDS) + 1)}")
    for family, found in counts.items():
        print(f"| {family} | {' | '.join(str(found[kind]) for kind in KINDS)} |")
    return int(any(found[WRONG] for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
