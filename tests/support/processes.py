"""Servers as users start them: as commands."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.client import Client, free_ports, until

BIN = Path(sys.executable).parent
# `make test-gpu` runs from the source, with no script installed.
MANTA = [BIN / "manta"] if (BIN / "manta").exists() else [sys.executable, "-m", "deployments.cli"]


class Command:
    """A process with a session and a Ray folder of its own."""

    def __init__(self, *arguments, cwd=None):
        self._folder = tempfile.mkdtemp(prefix="m")  # Short, since Ray puts sockets in it.
        self._log = Path(self._folder, "output")
        self.ray_folder = Path(self._folder, "ray")
        self._family = set()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [str(argument) for argument in arguments],
                stdout=log,
                stderr=log,
                cwd=cwd or self._folder,
                env=os.environ | {"RAY_TMPDIR": self._folder},
                start_new_session=True,
                # A shell has a job in the background ignore Ctrl-C, and its children too.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._log.read_text()

    def await_output(self, text):
        until(lambda: text in self.output or self.process.poll() is not None, 600)
        assert text in self.output, self.output
        self.survivors()

    def wait(self):
        until(lambda: self.survivors() is None or self.process.poll() is not None, 600)
        return self.process.returncode

    def survivors(self):
        """The descendants, of all that were ever seen, that still run."""
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                self._family |= set(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._family if _runs(process)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.survivors(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        print(self.output)
        shutil.rmtree(self._folder, ignore_errors=True)


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class MantaServe(Command):
    def __init__(self, *flags, ports=None):
        ports = ports or free_ports()
        self.client = Client(**ports)
        port_flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
        super().__init__(*MANTA, "serve", *port_flags, *flags)
