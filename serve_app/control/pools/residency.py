"""Which of a pool's models are in memory, and which must leave it to keep the budget."""

from collections import OrderedDict
from collections.abc import Iterator

from serve_app.control.pools.pooled_model import PooledModel


class Residency:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.models: OrderedDict[PooledModel, None] = OrderedDict()
        """The resident models, from the least recently used."""
        self.used = 0
        self.reserved = 0
        """What the loads in progress are expected to take."""
        self._used_from_start = 0  # By the models that are not loaded on demand.

    def add(self, model: PooledModel) -> None:
        self.models[model] = None
        self._count(model, model.nbytes)

    def remove(self, model: PooledModel) -> None:
        del self.models[model]
        self._count(model, -model.nbytes)

    def _count(self, model: PooledModel, nbytes: int) -> None:
        self.used += nbytes
        if not model.registration.on_demand:
            self._used_from_start += nbytes

    @property
    def is_over_budget(self) -> bool:
        return self.used + self.reserved > self.budget

    def evictable(self) -> Iterator[PooledModel]:
        """The models that may leave once idle, in the order in which they should.

        Those that load at the start stay, unless they alone exceed the budget.
        """
        yield from (model for model in self.models if model.registration.on_demand)
        if self._used_from_start > self.budget:
            yield from (model for model in self.models if not model.registration.on_demand)
