"""What the `manta` script calls: the command, with its ways onto a Ray cluster."""

import os
import signal
import sys
from typing import Any


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback.
    from deployments.launch.supervisor import supervise
    from serve_app.cli.main import run

    itself = [sys.executable, "-P", "-m", "deployments.cli"]
    run(serve_on_ray=supervise, score_on_ray=_score_on_ray, manta_command=itself)


def _score_on_ray(*arguments: Any) -> Any:
    from deployments.ray_compat import FOR_THE_DRIVER

    os.environ.update(FOR_THE_DRIVER | os.environ)  # Ray reads these as it is imported.
    from deployments.launch.scoring import scoring

    return scoring(*arguments)
