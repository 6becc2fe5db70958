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
from deployments.discovery.execution_record import read_record
from deployments.manager.members import MemberConnection, MemberRegistry, on_node_of
from deployments.manager.pool import Pool
from deployments.manager.state import ManagerState
from deployments.manager.stuck import SHARE_OF_TIMEOUT, why_stuck
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn

_PERIOD_S, _LONGEST_PERIOD_S = 1, 4
_MOST_CHECKS_A_SECOND = 500
"""So a large cluster is checked less often, but still so often that its links need no ping."""
_SILENT_S = 3
_SAMPLE_S = 0.5
_EXIT_S = 5
_TASK_START_S = 4
"""About how long Ray takes to start a worker on a busy node, and to run a task there."""


@dataclass
class _Check:
    """The manager's questions to one replica."""

    answer: asyncio.Future[dict[str, Activity]]
    asked_at: float
    activities: dict[str, Activity] = field(default_factory=dict)
    """By `load_id`, from the last answer."""
    warned: bool = False
    inspecting: asyncio.Task[None] | None = None
    ending: bool = False


class HealthChecker:
    def __init__(self, registry: MemberRegistry, state: ManagerState) -> None:
        self._registry = registry
        self._state = state
        self._checks: dict[MemberConnection, _Check] = {}

    async def run(self) -> None:
        while True:
            period_s = len(self._checks) / _MOST_CHECKS_A_SECOND
            await asyncio.sleep(min(max(_PERIOD_S, period_s), _LONGEST_PERIOD_S))
            serving = [each for each in self._registry.connections if each.member.replica]
            self._checks = {each: self._ask(each) for each in serving}
            for pool in self._state.pools.values():
                replicas = [each for each in self._registry.of(pool.apps) if each.member.replica]
                for replica in replicas:
                    self._judge(pool, replica, replicas)

    def _ask(self, replica: MemberConnection) -> _Check:
        """Take in the answer to the last question, if it has come, and ask again."""
        check, now = self._checks.get(replica), time.monotonic()
        if check is None:
            return _Check(replica.rpc.call(ReplicaApi.activity), now)
        if check.answer.done():
            if not check.answer.exception():
                check.activities, check.warned = check.answer.result(), False
            check.answer, check.asked_at = replica.rpc.call(ReplicaApi.activity), now
        return check

    def _judge(
        self, pool: Pool, replica: MemberConnection, replicas: list[MemberConnection]
    ) -> None:
        check, timeout_s = self._checks[replica], pool.options.health_check_timeout_s
        silent_s = time.monotonic() - check.asked_at
        if check.ending:
            return
        is_slow = any(each.running_s > timeout_s / 2 for each in check.activities.values())
        if silent_s < _PERIOD_S / 2 and not is_slow:
            return
        others = [self._checks[each] for each in replicas if each is not replica]
        if silent_s > _SILENT_S and not check.warned:
            check.warned = True
            logger.warning("%s has not answered for %.0f s", _label(pool, replica), silent_s)
        if silent_s > max(_PERIOD_S, timeout_s * SHARE_OF_TIMEOUT - _TASK_START_S):
            if check.inspecting is None or check.inspecting.done():
                check.inspecting = spawn(self._kill_if_frozen(pool, replica, others))
            return
        for load_id, own in check.activities.items():
            if own.running_s and (cause := why_stuck(own, _of(load_id, others), pool.options)):
                of_model = f" of {self._name(load_id)}" if pool.is_shared else ""
                running = f"has been in one execution{of_model} for {own.running_s:.0f} s"
                self._replace(pool, replica, f"{running}, and {cause}")
                spawn(_end(replica, stuck=True))
                return

    def _name(self, load_id: str) -> str:
        version = self._state.versions.get(load_id)
        return printable(str(version.registration.id)) if version else "an unloaded model"

    async def _kill_if_frozen(
        self, pool: Pool, replica: MemberConnection, others: list[_Check]
    ) -> None:
        """Look at a silent replica from its node. It may be cut off, or computing with the GIL."""
        check, member = self._checks.get(replica), replica.member
        if check is None:
            return
        answer = check.answer
        with contextlib.suppress(ray.exceptions.RayError):  # The process or its node is gone.
            inspecting = on_node_of(member, _inspect, member.pid, member.execution_record)
            stopped, cpu, running = await inspecting
            silent_s = time.monotonic() - check.asked_at
            causes = []
            for load_id in running if pool.is_shared else check.activities:
                last = check.activities.get(load_id, Activity())
                presumed = last._replace(running_s=silent_s, abandoned=False, cpu=cpu)
                causes.append(why_stuck(presumed, _of(load_id, others), pool.options))
            # Any one of the models that are running may be the one that is merely slow.
            cause = "it is stopped" if stopped else min(causes, default="")
            if cause and not answer.done():
                self._replace(pool, replica, f"has not answered for {silent_s:.0f} s: {cause}")
                await on_node_of(member, _kill, member.pid)

    def replace_failing(self, load_id: str, id: str) -> None:
        """Replace a replica that a caller has found failing, but only one of a model at a time.

        In a shared pool, only the model is replaced.
        """
        version = self._state.versions.get(load_id)
        if version is None or (pool := self._state.pools.get(version.pool)) is None:
            return
        replicas = [each for each in self._registry.of(pool.apps) if each in self._checks]
        failing = next((each for each in replicas if each.member.id == id), None)
        if failing is None or len(replicas) < 2:
            return
        if pool.is_shared:
            what = f"fails every request to {self._name(load_id)}, while the others answer"
            logger.error("%s %s. It loads that model again.", _label(pool, failing), what)
            failing.rpc.call(ReplicaApi.reload_model, load_id)
            return
        is_whole = pool.is_complete([each.member for each in replicas])
        if is_whole and not any(self._checks[each].ending for each in replicas):
            self._replace(pool, failing, "fails every request, while the others answer")
            spawn(_end(failing, stuck=False))

    def _replace(self, pool: Pool, replica: MemberConnection, cause: str) -> None:
        logger.error("%s %s. It is being replaced.", _label(pool, replica), cause)
        if replica in self._checks:
            self._checks[replica].ending = True


async def _end(replica: MemberConnection, stuck: bool) -> None:
    """Tell a replica to give its queue back and exit, and kill it if it does not."""
    replica.rpc.call(ReplicaApi.exit, stuck=stuck)
    await asyncio.sleep(_EXIT_S)
    if not replica.rpc.channel.closed:
        with contextlib.suppress(ray.exceptions.RayError):  # The process or its node is gone.
            await on_node_of(replica.member, _kill, replica.member.pid)


def _label(pool: Pool, replica: MemberConnection) -> str:
    member = replica.member
    return f"A replica of {printable(pool.label)} (pid {member.pid} on {member.host})"


def _of(load_id: str, checks: list[_Check]) -> list[Activity]:
    return [each.activities[load_id] for each in checks if load_id in each.activities]


def _inspect(pid: int, record: str) -> tuple[bool, float, list[str]]:
    """Whether a process is stopped, the cores that it uses, and the `load_ids` that it records."""
    process = psutil.Process(pid)
    cores = process.cpu_percent(_SAMPLE_S) / 100
    running = [each.load_id for each in read_record(record)] if record else []
    return process.status() == psutil.STATUS_STOPPED, cores, running


def _kill(pid: int) -> None:
    psutil.Process(pid).kill()
