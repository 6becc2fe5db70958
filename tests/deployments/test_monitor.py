import asyncio
from types import SimpleNamespace

from deployments.discovery.control_protocol import Member
from deployments.manager.members import MemberConnection, MemberRegistry
from deployments.manager.monitor import Monitor
from serve_app.config.settings import Settings
from serve_app.core.model_id import ModelId
from serve_app.telemetry import aggregator
from serve_app.telemetry.counts import MetricsReport, ModelKey

KEY = ModelKey(ModelId("m"), 1)


def test_processes_that_leave_are_added_up_and_forgotten_with_no_scrape(tmp_path, monkeypatch):
    clock, registry = SimpleNamespace(now=1), MemberRegistry()
    monkeypatch.setattr(aggregator, "time", SimpleNamespace(time=lambda: clock.now))
    registry.connections.append(
        MemberConnection(Member("in", "", 0, "node", "id", 1, accepts=True), None)
    )
    store = SimpleNamespace(set_metrics=lambda pickled: None)
    monitor = Monitor(Settings(model_repository=tmp_path), store, registry, None)

    async def come_and_go():
        for number in range(200):
            for total in (1, 2):  # It returns once, and reports its totals again.
                report = MetricsReport({KEY: {"success": total}}, {})
                monitor.aggregator.receive(str(number), "node", report)
                await monitor.save()
            clock.now += 600

    asyncio.run(come_and_go())
    assert len(monitor.aggregator._processes) <= 7
    assert monitor.aggregator.counters == {"node": {KEY: {"success": 400}}}
