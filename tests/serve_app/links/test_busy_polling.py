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


class Traffic:
    """A caller's exchanges, on a machine that takes `waking_us` to wake a core that slept."""

    def __init__(self, monkeypatch, period_us, answer_us, pause_us):
        self.loop, self._waits = Loop(), {True: answer_us, False: pause_us}
        monkeypatch.setattr(busy_polling, "monotonic", lambda: self.loop.now)
        self.poller = busy_polling.BusyPoller(self.loop, period_us)

    def polled_us(self, count, waking_us):
        """For each of so many exchanges."""
        before = self.loop.turns
        for _ in range(count):
            for sent, wait_us in self._waits.items():
                self.poller.note_frame(sent)
                self.loop.run_for(wait_us)
                if not self.loop.due:
                    self.loop.run_for(waking_us)
        return (self.loop.turns - before) * 5 / count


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
    traffic = Traffic(monkeypatch, period_us, answer_us, pause_us)
    traffic.polled_us(700, waking_us=100)
    idle_s = traffic.poller.idle_s
    assert traffic.polled_us(100, waking_us=100) == pytest.approx(polled_us, rel=0.1)
    assert (traffic.poller.idle_s - idle_s) * 1e6 / 100 == pytest.approx(polled_us, rel=0.1)
    traffic.loop.run_for(2000)
    assert not traffic.loop.due


def test_it_polls_only_while_that_shortens_the_waits(monkeypatch):
    traffic = Traffic(monkeypatch, 1000, 200, 100)
    for waking_us, polled_us in ((5, 0), (100, 300), (5, 0)):
        traffic.loop.run_for(11e6)
        traffic.polled_us(700, waking_us)
        assert traffic.polled_us(100, waking_us) == pytest.approx(polled_us, rel=0.1)
