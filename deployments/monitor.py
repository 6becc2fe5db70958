"""The manager's part in telemetry: it sums every process's counts, and holds the live settings."""

import asyncio
import pickle

from deployments.dialogue import MemberSide
from deployments.roster import Roster, ask_each
from deployments.store import Store
from serve_app import log
from serve_app.control.orders import Row
from serve_app.settings import Settings
from serve_app.telemetry.ledger import Ledger
from serve_app.telemetry.live import Change, Live
from serve_app.telemetry.machine import Machine
from serve_app.telemetry.operations import Running, Snapshot

_ANSWER_S = 0.5
"""A process that takes longer is shown as it last reported."""
_HEARING_S = 5


class Monitor:
    def __init__(
        self, settings: Settings, store: Store, roster: Roster, saved: tuple[Ledger, Live] | None
    ) -> None:
        """`saved` is from a predecessor. What clients set lasts until the settings change."""
        self.ledger, live = saved or (Ledger(), Live(settings))
        self.live = live if live.settings == settings else Live(settings)
        log.configure(settings, self.live.log)
        self._store = store
        self._roster = roster
        self._saving = asyncio.Lock()
        self._closed = False

    async def snapshot(self, here: str, rows: list[Row], machines: bool) -> Snapshot:
        flushed = ask_each(self._roster.present, MemberSide.flush, timeout_s=_ANSWER_S)
        sampled, _ = await asyncio.gather(self._machines(machines), flushed)
        members = [each.member for each in self._roster.present]
        ingresses = [member.host for member in members if member.accepts]
        targets = sorted(set(ingresses))
        self.ledger.note_absent({member.id for member in members})
        async with self._saving:
            if self.ledger.enter(targets):
                await (
                    self._write()
                )  # Before anyone sees them, so that a successor never shows less.
        replicas = [Running(each.key, each.host) for each in members if each.key and each.replica]
        gauges = self.ledger.gauges(targets)
        return Snapshot(
            here, targets, self.ledger.counters, gauges, replicas, ingresses, rows, sampled
        )

    async def _machines(self, wanted: bool) -> list[Machine]:
        """Each from the process that has been on it longest."""
        lines = {each.member.host: each.line for each in reversed(self._roster.present) if wanted}
        answers = [line.call(MemberSide.machine) for line in lines.values()]
        if answers:
            await asyncio.wait(answers, timeout=2 * _ANSWER_S)
        return [each.result() for each in answers if each.done() and not each.exception()]

    async def change(self, change: Change) -> None:
        self.live = self.live.changed(change)
        log.configure(self.live.settings, self.live.log)
        await self.save()
        await ask_each(self._roster.present, MemberSide.adopt, self.live, timeout_s=_HEARING_S)

    async def save(self) -> None:
        async with self._saving:
            await self._write()

    async def close(self) -> None:
        await self.save()
        self._closed = True

    async def _write(self) -> None:
        if not self._closed:
            await asyncio.to_thread(self._store.set_figures, pickle.dumps((self.ledger, self.live)))
