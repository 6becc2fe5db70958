"""How long clients wait before they give up, as learned from those that did.

In a queue that grows without end, the oldest request is always about to be given up, so a model
that serves in order answers nobody. Serving the newest first then answers as many as the model can.
"""

from collections import deque
from statistics import median

_ENOUGH_SAMPLES = 3
_MOST_SAMPLES = 32
_REMEMBERED_S = 5
_OUTLASTED = 1.25
"""A request this much older than any that was given up has a patient client."""


class Patience:
    def __init__(self) -> None:
        self._ages: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._forget_at = 0.0

    def gave_up(self, age_s: float, now: float) -> None:
        """Note that a client left a request which had waited this long in the queue."""
        if now > self._forget_at:
            self._ages.clear()
        self._ages.append(age_s)
        self._forget_at = now + max(_REMEMBERED_S, 2 * age_s)

    def is_known(self, now: float) -> bool:
        return now <= self._forget_at and len(self._ages) >= _ENOUGH_SAMPLES

    def favors_newest(self, oldest_s: float, newest_s: float) -> bool:
        """Whether the oldest request's client is likely to leave soon, and the newest's is not."""
        safe_s = median(self._ages) / 2  # Some clients leave at once, as when they hedge.
        return newest_s < safe_s <= oldest_s <= max(self._ages) * _OUTLASTED
