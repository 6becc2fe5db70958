"""The manager's record of one load of one model version."""

import time
from dataclasses import dataclass, field

from deployments.discovery.assignment import DeploymentSpec
from deployments.discovery.control_protocol import Member
from deployments.links.replica_set import Replica, ReplicaSetInfo
from serve_app.config.serve_options import ServeOptions

_SETTLED_S = 30
_LONGEST_PAUSE_S = 30
_FORGOTTEN_S = 90


@dataclass
class LoadedVersion:
    model: str
    apps: dict[str, DeploymentSpec]
    """The Serve application of each pool."""
    options: ServeOptions
    stateful: bool
    has_served: bool = False
    stopping: bool = False
    failures: int = 0
    """How many of its replicas have failed to load."""
    cause: str = ""
    """Why the last of them did."""
    early_deaths: int = 0
    """How many replicas in a row have died young, or failed to load in place of one."""
    _last_death: float = 0
    _ranks: dict[str, int] = field(default_factory=dict)

    @property
    def autoscaled(self) -> bool:
        return self.options.autoscaling_config is not None

    def fail(self, cause: str) -> None:
        self.failures, self.cause = self.failures + 1, cause

    def note_death(self, started: float, served_s: float) -> None:
        """Of a replica that started at that time of day. Those that die together count once."""
        if served_s >= _SETTLED_S or time.time() - self._last_death > _FORGOTTEN_S:
            self.early_deaths = 0
        if served_s < _SETTLED_S and started > self._last_death:
            self.early_deaths += 1
            self._last_death = time.time()

    @property
    def pause_s(self) -> float:
        if self.early_deaths < 3 or time.time() - self._last_death > _FORGOTTEN_S:
            return 0
        return min(_LONGEST_PAUSE_S, 2.0 ** min(self.early_deaths - 3, 10))

    def is_complete(self, members: list[Member]) -> bool:
        apps = [member.app for member in members if member.replica]
        return all(apps.count(app) >= max(1, spec.min_replicas) for app, spec in self.apps.items())

    def target(self, members: list[Member]) -> ReplicaSetInfo:
        serving = [member for member in members if member.replica]
        if self.stateful:
            before, self._ranks = self._ranks, {}
            replicas_by_rank = [
                seat for app in self.apps for seat in self._replicas_by_rank(app, serving, before)
            ]
        else:
            replicas_by_rank = [member.replica for member in serving]
        limits = (self.options.max_queued_requests, self.options.max_queued_bytes)
        return ReplicaSetInfo(
            self.model, self.stateful, limits if self.autoscaled else None, replicas_by_rank
        )

    def _replicas_by_rank(
        self, app: str, serving: list[Member], before: dict[str, int]
    ) -> list[Replica | None]:
        """Serve's rank gives a replica its seat, or else it gets the first that is vacant.

        A replacement that starts while its predecessor is still stopping has a rank past the last.
        """
        replicas_by_rank: list[Replica | None] = [None] * len(self.apps[app].replica_specs)
        ranked = [(m.rank, m.replica) for m in serving if m.app == app and m.replica]
        for rank, replica in sorted(ranked, key=lambda x: (x[1].id not in before, x[0])):
            vacant = [index for index, seat in enumerate(replicas_by_rank) if seat is None]
            wanted = before.get(replica.id, rank)
            if vacant:
                index = self._ranks[replica.id] = wanted if wanted in vacant else vacant[0]
                replicas_by_rank[index] = replica
        return replicas_by_rank
