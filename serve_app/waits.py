"""Which models have long been waiting for which, across the whole server, to find cycles."""

from collections import deque
from collections.abc import Callable, Iterable

from serve_app.calls import SLOW_CALL_S

_FORGET_S = 2.5 * SLOW_CALL_S  # A wait that goes on is reported again before then.


class WaitGraph:
    def __init__(self, steps_of: Callable[[str], Iterable[str]]) -> None:
        """`steps_of` gives the models that an ensemble waits for."""
        self._steps_of = steps_of
        self._waits: dict[tuple[str, str], float] = {}

    def add(self, caller: str, callee: str, now: float) -> list[str]:
        """Gives the cycle that this wait closes, from the caller on; or nothing."""
        self._waits = {wait: at for wait, at in self._waits.items() if now - at < _FORGET_S}
        paths, seen = deque([[caller, callee]]), {callee}
        while paths:
            *before, last = path = paths.popleft()
            if last == caller:
                return before
            waited = [b for a, b in self._waits if a == last]
            for model in {*waited, *self._steps_of(last)} - seen:
                seen.add(model)
                paths.append([*path, model])
        self._waits[caller, callee] = now
        return []
