"""Which models have long been waiting for which, across the whole server, to find cycles."""

from collections import deque
from collections.abc import Callable, Iterable


class WaitGraph:
    def __init__(self, steps_of: Callable[[str], Iterable[str]]) -> None:
        """`steps_of` gives the models that an ensemble waits for."""
        self._steps_of = steps_of
        self._last_seen: dict[tuple[str, str, bool], float] = {}

    def add(
        self, caller: str, callee: str, since: float, now: float, for_resource: bool = False
    ) -> list[str]:
        """Record a wait. Gives the cycle that it closes with waits seen since it began, if any.

        A wait is for a call, or for a rate limiter's resource. A call fails if it is in a cycle,
        while a resource can be borrowed. So a call is not told of a cycle that has a resource.
        """
        waits = [
            (waiter, awaited)
            for (waiter, awaited, is_for_resource), seen in self._last_seen.items()
            if seen > since and (for_resource or not is_for_resource)
        ]
        paths, reached = deque([[caller, callee]]), {callee}
        while paths:
            *before, last = path = paths.popleft()
            if last == caller:
                return before
            for model in {*(b for a, b in waits if a == last), *self._steps_of(last)} - reached:
                reached.add(model)
                paths.append([*path, model])
        self._last_seen[caller, callee, for_resource] = now
        return []
