"""Which models have long been waiting for which, across the whole server, to find cycles."""

from collections import deque
from collections.abc import Callable, Iterable


class WaitGraph:
    def __init__(self, steps_of: Callable[[str], Iterable[str]]) -> None:
        """`steps_of` gives the models that an ensemble waits for."""
        self._steps_of = steps_of
        self._last_seen: dict[tuple[str, str], float] = {}

    def add(self, caller: str, callee: str, since: float, now: float) -> list[str]:
        """Record a wait. Gives the cycle that it closes with waits seen since it began, if any."""
        waits = [wait for wait, seen in self._last_seen.items() if seen > since]
        paths, reached = deque([[caller, callee]]), {callee}
        while paths:
            *before, last = path = paths.popleft()
            if last == caller:
                return before
            for model in {*(b for a, b in waits if a == last), *self._steps_of(last)} - reached:
                reached.add(model)
                paths.append([*path, model])
        self._last_seen[caller, callee] = now
        return []
