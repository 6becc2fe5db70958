"""The command `manta`, run in this process."""

import signal
import sys
from types import SimpleNamespace

import pytest

from deployments.launch.supervisor import supervise
from serve_app.cli import main
from tests.support.processes import MANTA


@pytest.fixture
def manta(monkeypatch, capsys):
    """Gives the status, and what was printed. An error's message is the status."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["manta", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", signal.signal)  # The command replaces it.
        with pytest.raises(SystemExit) as ended:
            main.run(serve_on_ray=supervise, score_on_ray=None, manta_command=MANTA)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run
