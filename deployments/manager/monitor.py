"""The manager's part in telemetry: it sums every process's counts, and holds the live settings."""

import asyncio
import dataclasses
import pickle
from functools import partial

from deployments.discovery.control_protocol import MemberApi
from deployments.discovery.state_store import StateStore
from deployments.manager.members import BROADCAST_TIMEOUT_S, MemberRegistry, call_each
from deployments.manager.rounds import Rounds
from serve_app.config.live_settings import LiveSettings, SettingsChange
from serve_app.config.settings import Settings
from serve_app.routing.management import IndexEntry, RunningReplica, TelemetrySnapshot
from serve_app.telemetry.aggregator import MetricsAggregator
from serve_app.telemetry.machine import NodeMetrics
from serve_app.telemetry.trace_file import TraceFiles

_ANSWER_S = 0.5
"""How long a process has to send its metrics. A slower one is shown as it last reported."""
_PAUSE_S = 1.5e-3
"""Between two rounds of asking every process, for each process: three seconds for 2,000."""


class Monitor:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        registry: MemberRegistry,
        saved: tuple[MetricsAggregator, LiveSettings] | None,
    ) -> None:
        """`saved` is from a predecessor. What clients set lasts until the settings change."""
        self.aggregator, live = saved or (MetricsAggregator(), LiveSettings(settings))
        self.live = live if live.settings == settings else LiveSettings(settings)
        self.live.configure_logging()
        self.trace_files = TraceFiles(continues=saved is not None)
        self._store = store
        self._registry = registry
        self._saving = asyncio.Lock()
        self._closed = False
        members = registry.connections
        self._snapshots = Rounds(partial(self._collect, machines=False), members, _PAUSE_S)
        self._scrapes = Rounds(partial(self._collect, machines=True), members, _PAUSE_S)
        self._saves = Rounds(self._save, members, _PAUSE_S)

    async def snapshot(
        self, node: str, rows: list[IndexEntry], for_scrape: bool
    ) -> TelemetrySnapshot:
        whole = await (self._scrapes if for_scrape else self._snapshots).next()
        if not for_scrape:
            return dataclasses.replace(whole, here=node, rows=rows)
        counters, gauges = ({node: x.get(node, {})} for x in (whole.counters, whole.gauges))
        return dataclasses.replace(whole, here=node, rows=rows, counters=counters, gauges=gauges)

    async def _collect(self, machines: bool) -> TelemetrySnapshot:
        sampled, _ = await asyncio.gather(self._machines(machines), self._flush())
        members = [each.member for each in self._registry.connections]
        ingresses = [member.host for member in members if member.accepts]
        targets = sorted(set(ingresses))
        async with self._saving:
            if self._merge():
                # Save before anyone sees the counts, so that a successor never shows less.
                await self._write()
        serving = (each for each in self._registry.connections if each.member.replica)
        replicas = [RunningReplica(key, x.member.host) for x in serving for key in x.resident]
        counters, gauges = self.aggregator.counters, self.aggregator.gauges(targets)
        return TelemetrySnapshot("", targets, counters, gauges, replicas, ingresses, [], sampled)

    async def _flush(self) -> None:
        connections = list(self._registry.connections)
        answers = await call_each(connections, MemberApi.flush, timeout_s=_ANSWER_S)
        for connection, answer in zip(connections, answers, strict=True):
            if answer.done():
                connection.note_resident(answer)
            else:
                answer.add_done_callback(connection.note_resident)

    async def _machines(self, wanted: bool) -> list[NodeMetrics]:
        """Each node's metrics, from the process that has been on that node longest."""
        oldest = {each.member.host: each for each in reversed(self._registry.connections) if wanted}
        answers = await call_each(oldest.values(), MemberApi.machine, timeout_s=2 * _ANSWER_S)
        return [each.result() for each in answers if each.done() and not each.exception()]

    async def change(self, change: SettingsChange) -> None:
        self.live = self.live.changed(change)
        self.live.configure_logging()
        await self.save()
        members = self._registry.connections
        await call_each(members, MemberApi.apply_settings, self.live, timeout_s=BROADCAST_TIMEOUT_S)

    def _merge(self) -> bool:
        """Add up the counts received, and forget the processes long gone. True if a sum grew."""
        members = [each.member for each in self._registry.connections]
        self.aggregator.update_members({member.id for member in members})
        return self.aggregator.merge_pending(sorted({m.host for m in members if m.accepts}))

    async def save(self) -> None:
        """Merge and save. Each process's leaving calls this, so nothing piles up unscraped."""
        await self._saves.next()

    async def _save(self) -> None:
        async with self._saving:
            self._merge()
            await self._write()

    async def close(self) -> None:
        await self._save()
        self._closed = True

    async def _write(self) -> None:
        if not self._closed:
            pickled = pickle.dumps((self.aggregator, self.live))
            await asyncio.to_thread(self._store.set_metrics, pickled)
