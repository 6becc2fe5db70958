"""When a process polls for the next frame, and when it sleeps."""

import pytest

from serve_app.links import busy_polling


class Loop:
    """A loop with a clock of its own, on which an empty turn takes 5 µs."""

    def __init__(self):
        self.now, self.due, self.turns = 1.0, [], 0

    def call_soon(self, callback):
        self.due.append(callback)

    def run_for(self, microseconds):
        end = self.now + microseconds / 1e6
        while self.due and self.now < end:
            self.now += 5e-6
            self.turns += 1
            self.due.pop(0)()
        self.now = end


@pytest.mark.parametrize(
    ("period_us", "answer_us", "pause_us", "polled_us"),
    [
        (1000, 200, 100, 300),  # One client that sends as soon as it has its answer.
        (1000, 200, 10_000, 200),  # Sparse traffic: only the wait for the answer.
        (1000, 10_000, 10_000, 0),  # A slow model.
        (0, 200, 100, 0),
    ],
)
def test_it_polls_only_through_waits_that_have_been_short(
    monkeypatch, period_us, answer_us, pause_us, polled_us
):
    loop = Loop()
    monkeypatch.setattr(busy_polling, "monotonic", lambda: loop.now)
    poller = busy_polling.BusyPoller(loop, period_us)
    for _ in range(100):
        poller.note_frame(sent=True)
        loop.run_for(answer_us)
        poller.note_frame(sent=False)
        loop.run_for(pause_us)
    assert loop.turns * 5 / 100 == pytest.approx(polled_us, rel=0.1)
    assert poller.idle_s * 1e6 / 100 == pytest.approx(polled_us, rel=0.1)
    loop.run_for(2000)
    assert not loop.due
