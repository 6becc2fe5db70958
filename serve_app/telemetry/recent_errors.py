"""The requests that lately failed or were refused in one process, for the status page."""

import time
from collections import Counter

from serve_app.telemetry.counts import LAST, Counts, LastError, ModelKey

SPAN_S = 60
_MAX_CAUSE_CHARACTERS = 1000


class RecentErrors:
    def __init__(self) -> None:
        self._by_second: dict[ModelKey, Counter[int]] = {}
        self._last: dict[ModelKey, tuple[float, str]] = {}

    def note(self, key: ModelKey, cause: str) -> None:
        now = time.time()
        self._by_second.setdefault(key, Counter())[int(now)] += 1
        self._last[key] = (now, shortened(cause, _MAX_CAUSE_CHARACTERS))

    def gauges(self) -> Counts:
        """The last minute's count and the last cause, of each model that had an error in it."""
        gauges: Counts = {}
        since = time.time() - SPAN_S
        for key, (at, cause) in list(self._last.items()):
            if at < since:
                del self._last[key], self._by_second[key]
                continue
            counts = self._by_second[key]
            for second in [second for second in list(counts) if second + 1 <= since]:
                del counts[second]
            gauges[key] = {"recent_errors": counts.total()}
            gauges[LastError(key.id, key.version)] = {LAST: at, ("cause", cause): 1}
        return gauges


def shortened(text: str, most: int) -> str:
    """Cut in the middle, since a long message often ends in its cause."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
