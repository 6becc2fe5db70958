"""A model that takes its process for its own, as models for Triton do."""

from tests.support.client import until
from tests.support.repository import io

_BODY = """
    def initialize(self, args):
        import argparse, signal
        argparse.ArgumentParser().parse_args()
        self.seen = []
        note = lambda number, frame: self.seen.append(number)
        signal.signal(signal.SIGTERM, note)
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        os.kill(os.getpid(), signal.SIGUSR1)
        first = signal.signal(signal.SIGUSR2, note)
        assert first == signal.SIG_DFL and signal.signal(signal.SIGUSR2, note) is note
        os.kill(os.getpid(), signal.SIGUSR2)

    def execute(self, requests):
        return [reply(Y=text(len(self.seen))) for r in requests]
"""


def add_model(repo):
    repo.python("habits", io(out="BYTES") + "instance_group { kind: KIND_CPU }", _BODY)


def check(client):
    until(lambda: client.told("habits") == 1, 30)
