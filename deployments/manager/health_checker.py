"""Ends replicas that are stuck, stopped or failing, so that Serve replaces them.

Serve's own health check notices only a process that has not answered for three timeouts in a row.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

import psutil
import ray

from deployments.discovery.control_protocol import Activity, ReplicaApi
from deployments.manager.loaded_version import LoadedVersion
from deployments.manager.members import MemberConnection, MemberRegistry, on_node_of
from deployments.manager.stuck import SHARE_OF_TIMEOUT, why_stuck
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn

_PERIOD_S = 1
_SILENT_S = 3
_SAMPLE_S = 0.5
_EXIT_S = 5
_TASK_START_S = 4
"""About how long Ray takes to start a worker on a busy node, and to run a task there."""


@dataclass
class _Check:
    """The manager's questions to one replica."""

    answer: asyncio.Future[Activity]
    asked_at: float
    activity: Activity = field(default_factory=Activity)
    """From the last answer."""
    warned: bool = False
    inspecting: asyncio.Task[None] | None = None
    ending: bool = False


class HealthChecker:
    def __init__(self, registry: MemberRegistry, versions: dict[str, LoadedVersion]) -> None:
        self._registry = registry
        self._versions = versions
        self._checks: dict[MemberConnection, _Check] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            serving = [each for each in self._registry.connections if each.member.replica]
            self._checks = {each: self._ask(each) for each in serving}
            by_app: dict[str, list[MemberConnection]] = {}
            for replica in serving:
                by_app.setdefault(replica.member.app, []).append(replica)
            for loaded in self._versions.values():
                replicas = [each for app in loaded.apps for each in by_app.get(app, ())]
                for replica in replicas:
                    self._judge(loaded, replica, replicas)

    def _ask(self, replica: MemberConnection) -> _Check:
        """Take in the answer to the last question, if it has come, and ask again."""
        check, now = self._checks.get(replica), time.monotonic()
        if check is None:
            return _Check(replica.rpc.call(ReplicaApi.activity), now)
        if check.answer.done():
            if not check.answer.exception():
                check.activity, check.warned = check.answer.result(), False
            check.answer, check.asked_at = replica.rpc.call(ReplicaApi.activity), now
        return check

    def _judge(
        self, loaded: LoadedVersion, replica: MemberConnection, replicas: list[MemberConnection]
    ) -> None:
        check, timeout_s = self._checks[replica], loaded.options.health_check_timeout_s
        silent_s = time.monotonic() - check.asked_at
        if check.ending or not (check.activity.running_s or silent_s > _PERIOD_S):
            return
        others = [self._checks[each].activity for each in replicas if each is not replica]
        if silent_s > _SILENT_S and not check.warned:
            check.warned = True
            logger.warning("%s has not answered for %.0f s", _label(loaded, replica), silent_s)
        if silent_s > max(_PERIOD_S, timeout_s * SHARE_OF_TIMEOUT - _TASK_START_S):
            if check.inspecting is None or check.inspecting.done():
                check.inspecting = spawn(self._kill_if_frozen(loaded, replica, others))
        elif cause := why_stuck(check.activity, others, loaded.options):
            running = f"has been in one execution for {check.activity.running_s:.0f} s"
            self._replace(loaded, replica, f"{running}, and {cause}")
            spawn(_end(replica, stuck=True))

    async def _kill_if_frozen(
        self, loaded: LoadedVersion, replica: MemberConnection, others: list[Activity]
    ) -> None:
        """Look at a silent replica from its node. It may be cut off, or computing with the GIL."""
        check, member = self._checks.get(replica), replica.member
        if check is None:
            return
        answer = check.answer
        with contextlib.suppress(ray.exceptions.RayError):  # The process or its node is gone.
            stopped, cpu = await on_node_of(member, _inspect, member.pid)
            silent_s = time.monotonic() - check.asked_at
            presumed = check.activity._replace(running_s=silent_s, abandoned=False, cpu=cpu)
            cause = "it is stopped" if stopped else why_stuck(presumed, others, loaded.options)
            if cause and not answer.done():
                self._replace(loaded, replica, f"has not answered for {silent_s:.0f} s: {cause}")
                await on_node_of(member, _kill, member.pid)

    def replace_failing(self, id: str) -> None:
        """Replace a replica that a caller has found failing, but only one of a model at a time."""
        for loaded in self._versions.values():
            replicas = [each for each in self._registry.of(loaded.apps) if each in self._checks]
            failing = next((each for each in replicas if each.member.id == id), None)
            if failing is None or len(replicas) < 2:
                continue
            is_whole = loaded.is_complete([each.member for each in replicas])
            if is_whole and not any(self._checks[each].ending for each in replicas):
                self._replace(loaded, failing, "fails every request, while the others answer")
                spawn(_end(failing, stuck=False))

    def _replace(self, loaded: LoadedVersion, replica: MemberConnection, cause: str) -> None:
        logger.error("%s %s. It is being replaced.", _label(loaded, replica), cause)
        if replica in self._checks:
            self._checks[replica].ending = True


async def _end(replica: MemberConnection, stuck: bool) -> None:
    """Tell a replica to give its queue back and exit, and kill it if it does not."""
    replica.rpc.call(ReplicaApi.exit, stuck=stuck)
    await asyncio.sleep(_EXIT_S)
    if not replica.rpc.channel.closed:
        with contextlib.suppress(ray.exceptions.RayError):  # The process or its node is gone.
            await on_node_of(replica.member, _kill, replica.member.pid)


def _label(loaded: LoadedVersion, replica: MemberConnection) -> str:
    member = replica.member
    return f"A replica of {printable(loaded.model)} (pid {member.pid} on {member.host})"


def _inspect(pid: int) -> tuple[bool, float]:
    """Whether a process is stopped, and the cores that it uses."""
    process = psutil.Process(pid)
    cores = process.cpu_percent(_SAMPLE_S) / 100
    return process.status() == psutil.STATUS_STOPPED, cores


def _kill(pid: int) -> None:
    psutil.Process(pid).kill()
