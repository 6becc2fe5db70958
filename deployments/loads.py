"""The manager's record of each model version: what it should run as, and how far it has come."""

import time
from dataclasses import dataclass, field

from ray.serve.schema import ApplicationStatusOverview

from deployments.membership import Member
from deployments.model import Assignment
from deployments.routes import Route
from serve_app.repository.config import ModelConfig


@dataclass
class Load:
    name: str
    version: int | None = None
    """None for a model that failed before its versions were known."""
    apps: dict[str, Assignment] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    config: ModelConfig | None = None
    """Set once all the replicas have loaded."""
    failure: str = ""

    @property
    def loading(self) -> bool:
        return self.config is None and not self.failure

    def members(self, present: list[Member]) -> list[Member]:
        return [member for member in present if member.app in self.apps]

    def advance(self, present: list[Member]) -> None:
        members = self.members(present)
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
        labels = next(iter(self.apps.values())).source.labels
        replicas = {member.id: member.address for member in self.members(present)}
        return Route(" ".join(self.apps), self.config, self.version, labels, replicas)


def _cause_of_death(message: str) -> str:
    if "ActorDiedError" in message:
        return "its process died while loading: it crashed, exited or ran out of memory"
    return "its replica could not start: " + (message.strip().splitlines() or [""])[-1]
