"""Where an execution's time goes. A backend marks the two moments that part its three stages."""

import threading
import time


class _Marks(threading.local):
    began = ended = 0.0


_marks = _Marks()


def model_begins() -> None:
    _marks.began = time.monotonic()


def model_ends() -> None:
    _marks.ended = time.monotonic()


def since(started: float) -> tuple[float, float, float]:
    """The seconds spent on the inputs, the model and the outputs. Call it on the instance."""
    now = time.monotonic()
    began = max(_marks.began, started)
    ended = _marks.ended if _marks.ended >= began else now
    return began - started, ended - began, now - ended
