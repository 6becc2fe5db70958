"""Quantiles over a sliding window, from counters that only grow."""

import bisect
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterable

from serve_app.telemetry.counts import SUMMARY_RATIO, Counts, Values, by_label

_WINDOW_S = 60
_KEPT_EVERY_S = 5


class SummaryWindow:
    """Keeps some earlier scrapes' counters, to take them from the present ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._earlier: deque[tuple[float, Counts]] = deque([(-math.inf, {})])

    def start(self, counters: Counts) -> Counts:
        """Note the counters of now, and give the latest that are at least a minute old."""
        now, earlier = time.monotonic(), self._earlier
        with self._lock:
            if now - earlier[-1][0] >= _KEPT_EVERY_S:
                earlier.append((now, {key: dict(values) for key, values in counters.items()}))
            while len(earlier) > 1 and now - earlier[1][0] >= _WINDOW_S:
                earlier.popleft()
            return earlier[0][1]


def quantiles_us(name: str, now: Values, before: Values, shares: Iterable[float]) -> list[float]:
    """NaN if there was no request in between, as in Prometheus's own summaries."""
    less = by_label(before, f"summary_{name}")
    counts = {float(x): n - less.get(x, 0) for x, n in by_label(now, f"summary_{name}").items()}
    powers = sorted(power for power, count in counts.items() if count > 0)
    if not powers:
        return [math.nan for _ in shares]
    up_to = list(itertools.accumulate(counts[power] for power in powers))
    places = (bisect.bisect_left(up_to, share * up_to[-1]) for share in shares)
    return [round(SUMMARY_RATIO ** powers[place]) for place in places]
