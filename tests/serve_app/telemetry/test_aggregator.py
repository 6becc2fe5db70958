import pickle
import random

from serve_app.core.model_id import ModelId
from serve_app.telemetry.aggregator import MetricsAggregator
from serve_app.telemetry.counts import LAST, CustomMetric, MetricsReport, ModelKey, by_model

KEY = ModelKey(ModelId("m"), 1)


def test_no_target_falls_and_all_add_up_whatever_comes_and_goes():
    chance, ledger = random.Random(1), MetricsAggregator()
    counted, seen = dict.fromkeys(["a1", "a2", "b1", "c1", "c2"], 0), {}
    for _ in range(2000):
        process = chance.choice(list(counted))
        counted[process] += chance.randrange(3)
        ledger.receive(process, process[0], MetricsReport({KEY: {"success": counted[process]}}, {}))
        ledger.update_members(set(chance.sample(list(counted), 3)))
        targets = sorted(chance.sample("ab", chance.randrange(3)))
        ledger.merge_pending(targets)
        ledger = pickle.loads(pickle.dumps(ledger))
        now = {node: counts[KEY]["success"] for node, counts in ledger.counters.items()}
        assert all(now[node] >= count for node, count in seen.items()) and "c" not in now
        assert not targets or by_model(ledger.counters.values())[KEY[:2]]["success"] == sum(
            counted.values()
        )
        seen = now


def test_gauges_end_with_their_process_and_the_last_set_wins():
    ledger = MetricsAggregator()
    added, last = (CustomMetric(name, "gauge", "", ()) for name in ("added", "last"))
    for process, when in (("a", 2), ("b", 3), ("c", 1)):
        gauges = {KEY: {"pending": 1}, added: {"value": 2}, last: {"value": when, LAST: when}}
        ledger.receive(process, process, MetricsReport({}, gauges))
    found = ledger.gauges(["a", "b"])
    assert [found["a"][key]["value"] for key in (added, last)] == [6, 3]
    assert (found["a"][KEY], found["b"]) == ({"pending": 2}, {KEY: {"pending": 1}})
    ledger.update_members({"a"})
    assert [ledger.gauges(["a"])["a"][key]["value"] for key in (added, last)] == [2, 2]
