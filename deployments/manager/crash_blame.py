"""Finding the model that keeps killing a pool, from what was running at each death.

Being there says little of a model that is always running, and much of one that seldom is. So each
death counts against a model by how seldom it ran. Three set aside a quiet model, and nine a busy
one.
"""

from deployments.discovery.execution_record import Running

_LEAST_WEIGHT, _ENOUGH = 0.3, 2.5
_FORGOTTEN_S = 600


class CrashBlame:
    def __init__(self) -> None:
        self._deaths: dict[str, list[tuple[float, float]]] = {}
        """By `load_id`, the time and weight of each death at which it was running."""

    def culprit(self, running: list[Running], now: float) -> tuple[str, int] | None:
        """Count a death. Gives the model to set aside, if any, and the deaths that it was at."""
        for load_id, deaths in list(self._deaths.items()):
            deaths[:] = [death for death in deaths if now - death[0] < _FORGOTTEN_S]
            if not deaths:
                del self._deaths[load_id]
        # Of several, the one that began last goes first: the others had run for a while unharmed.
        latest_first = sorted(running, key=lambda each: -each.began)
        for load_id, share in {each.load_id: each.busy_share for each in latest_first}.items():
            self._deaths.setdefault(load_id, []).append((now, max(_LEAST_WEIGHT, 1 - share)))
        for suspect in latest_first:
            deaths = self._deaths[suspect.load_id]
            if sum(weight for _, weight in deaths) >= _ENOUGH:
                self._excuse({when for when, _ in deaths})
                return suspect.load_id, len(deaths)
        return None

    def _excuse(self, explained: set[float]) -> None:
        self._deaths = {
            load_id: [death for death in deaths if death[0] not in explained]
            for load_id, deaths in self._deaths.items()
        }
