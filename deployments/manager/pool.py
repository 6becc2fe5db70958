"""The manager's record of a pool: replicas that many models share, or that one has to itself."""

import time
from dataclasses import dataclass, field

from deployments.discovery.control_protocol import Member
from serve_app.config.serve_options import INGRESS_POOL, DeploymentOptions
from serve_app.control.placement import DeploymentSpec
from serve_app.links.connection import Replica

_STABLE_S = 30
_LONGEST_PAUSE_S = 30
_FORGOTTEN_S = 90


@dataclass
class Pool:
    name: str
    """Its own, or that of its one model."""
    apps: dict[str, DeploymentSpec]
    """Its deployments, by the name of the Serve application that each is."""
    options: DeploymentOptions
    digest: str = ""
    """Of its name and options, if it is shared."""
    is_stateful: bool = False
    """Whether it is for one sequence model, which needs a replica at every rank."""
    has_served: bool = False
    stopping: bool = False
    failures: int = 0
    """How many of its replicas have failed to load."""
    cause: str = ""
    """Why a replica last failed to load, unless one has loaded since."""
    early_deaths: int = 0
    """How many replicas in a row have died young, or failed to load in place of one."""
    _last_death: float = 0
    _ranks: dict[str, int] = field(default_factory=dict)

    @property
    def is_shared(self) -> bool:
        return bool(self.digest)

    @property
    def is_ingress(self) -> bool:
        """Then it is part of the server's own application, and the manager does not deploy it."""
        return self.is_shared and self.name == INGRESS_POOL

    @property
    def label(self) -> str:
        if self.is_ingress:
            return "the ingress"
        return f"pool {self.name}" if self.is_shared else self.name

    def fail(self, cause: str) -> None:
        self.failures += 1
        self.cause = cause

    def note_death(self, started: float, served_s: float) -> None:
        """Count a replica's death towards the back-off. Those that die together count once."""
        if served_s >= _STABLE_S or time.time() - self._last_death > _FORGOTTEN_S:
            self.early_deaths = 0
        if served_s < _STABLE_S and started > self._last_death:
            self.early_deaths += 1
            self._last_death = time.time()

    @property
    def pause_s(self) -> float:
        if self.is_ingress:  # All other models would wait too.
            return 0
        if self.early_deaths < 3 or time.time() - self._last_death > _FORGOTTEN_S:
            return 0
        return min(_LONGEST_PAUSE_S, 2.0 ** min(self.early_deaths - 3, 10))

    def is_complete(self, members: list[Member]) -> bool:
        apps = [member.app for member in members if member.replica]
        return all(apps.count(app) >= max(1, spec.min_replicas) for app, spec in self.apps.items())

    def takes_requests(self, members: list[Member]) -> bool:
        if self.is_stateful:
            return self.is_complete(members)
        return any(member.replica for member in members)

    def replicas(self, members: list[Member]) -> list[Replica | None]:
        """Those that serve. They are by rank wherever callers must agree on an order."""
        serving = [member for member in members if member.replica]
        if not (self.is_stateful or self.is_shared):
            return [member.replica for member in serving]
        before, self._ranks = self._ranks, {}
        return [each for app in self.apps for each in self._by_rank(app, serving, before)]

    def _by_rank(
        self, app: str, serving: list[Member], before: dict[str, int]
    ) -> list[Replica | None]:
        """Each replica at the rank that it had, or else at Serve's, or else at the first vacant.

        A replacement that starts while its predecessor is still stopping has a rank past the last.
        """
        by_rank: list[Replica | None] = [None] * len(self.apps[app].replica_specs)
        ranked = [(m.rank, m.replica) for m in serving if m.app == app and m.replica]
        for rank, replica in sorted(ranked, key=lambda x: (x[1].id not in before, x[0])):
            vacant = [index for index, taken in enumerate(by_rank) if taken is None]
            wanted = before.get(replica.id, rank)
            if vacant:
                self._ranks[replica.id] = wanted if wanted in vacant else vacant[0]
                place = self._ranks[replica.id]
                by_rank[place] = replica._replace(rank=place)
        return by_rank
