"""The manager's record of each model version: what it should run as, and how far it has come."""

import time
from dataclasses import dataclass, field

from ray.serve.schema import ApplicationStatusOverview

from deployments.links.link import Replica
from deployments.membership import Member
from deployments.model import Assignment
from deployments.routes import Route
from serve_app.repository.config import ModelConfig
from serve_app.repository.ensemble_plan import Plan


@dataclass
class Load:
    name: str
    version: int | None = None
    """None for a model that failed before its versions were known."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    apps: dict[str, Assignment] = field(default_factory=dict)
    plan: Plan | None = None
    """What an ensemble has in place of applications."""
    config: ModelConfig | None = None
    """Set once all the replicas have loaded."""
    failure: str = ""
    started: float = field(default_factory=time.monotonic)
    _seated: dict[str, int] = field(default_factory=dict)

    @property
    def loading(self) -> bool:
        return self.config is None and not self.failure

    def advance(self, present: list[Member]) -> None:
        members = [member for member in present if member.app in self.apps]
        if len(members) >= sum(len(assignment.pool.slots) for assignment in self.apps.values()):
            self.config = members[0].config

    def diagnose(self, statuses: dict[str, ApplicationStatusOverview], timeout_s: int) -> None:
        """Find the failures that no replica lived to report."""
        found = [statuses[app] for app in self.apps if app in statuses]
        said = " ".join(d.message for status in found for d in status.deployments.values()).strip()
        if any(status.status == "DEPLOY_FAILED" for status in found):
            self.failure = _cause_of_death(said)
        elif time.monotonic() - self.started > timeout_s:
            self.failure = f"not loaded within {timeout_s} s (model_load_timeout_secs). {said}"

    def route(self, present: list[Member]) -> Route:
        assert self.config is not None and self.version is not None
        before, self._seated = self._seated, {}
        seats = [seat for app in self.apps for seat in self._seats(app, present, before)]
        return Route(self.config, self.version, self.labels, seats, self.plan)

    def _seats(
        self, app: str, present: list[Member], before: dict[str, int]
    ) -> list[Replica | None]:
        """Serve's rank gives a replica its seat, or else it gets the first that is vacant.

        A replacement that starts while its predecessor is still stopping has a rank past the last.
        """
        seats: list[Replica | None] = [None] * len(self.apps[app].pool.slots)
        members = [member for member in present if member.app == app]
        for member in sorted(members, key=lambda m: (m.replica.id not in before, m.rank)):
            vacant = [index for index, seat in enumerate(seats) if seat is None]
            wanted = before.get(member.replica.id, member.rank)
            if vacant:
                index = self._seated[member.replica.id] = wanted if wanted in vacant else vacant[0]
                seats[index] = member.replica
        return seats


def _cause_of_death(message: str) -> str:
    if "ActorDiedError" in message:
        return "its process died while loading: it crashed, exited or ran out of memory"
    return "its replica could not start: " + (message.strip().splitlines() or [""])[-1]
