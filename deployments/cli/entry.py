"""What the `manta` script calls."""

import signal


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback.
    from deployments.cli.main import run

    run()
