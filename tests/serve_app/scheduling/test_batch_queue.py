import random

import numpy as np
import pytest
from google.protobuf import text_format

from serve_app.config.model_config import ModelConfig, apply_defaults
from serve_app.config.serve_options import ServeOptions
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.job import Job
from tests.support.repository import tensor

SECOND = "max_queue_delay_microseconds: 1000000"
LEVELS = "priority_levels: 2 default_priority_level: 2"


def make(batching="", more="", **options):
    text = "max_batch_size: 8" + tensor("input", "X", dims=[-1], more=more)
    text += tensor("input", "O", more="optional: true")
    text += "" if batching is None else f"dynamic_batching {{ {batching} }}"
    config = text_format.Parse(text, ModelConfig())
    apply_defaults(config)
    return BatchQueue(config, ServeOptions(**options))


def job(rows=1, width=1, at=0.0, optional=False, **fields):
    inputs = {"X": np.zeros((rows, width), np.int32)}
    inputs |= {"O": np.zeros((rows, 1), np.int32)} if optional else {}
    return Job(Request(inputs, **fields), print, at)


def fill(queue, *jobs):
    for each in jobs:
        queue.push(each)
    return list(jobs)


def drain(queue, now=0.0):
    return [queue.take(now) for _ in iter(queue.__len__, 0)]


@pytest.mark.parametrize(
    ("batching", "rows", "batches"),
    [
        (None, [1, 1], [[1], [1]]),
        ("", [1] * 10, [[1] * 8, [1, 1]]),
        ("", [5, 4, 3], [[5], [4, 3]]),
        ("preferred_batch_size: [2, 4]", [1] * 7, [[1] * 4, [1, 1], [1]]),
        ("preferred_batch_size: [4]", [3, 3, 6], [[3], [3], [6]]),
    ],
)
def test_batch_sizes(batching, rows, batches):
    queue = make(batching)
    fill(queue, *map(job, rows))
    got = [[each.request.inputs["X"].shape[0] for each in batch] for batch in drain(queue)]
    assert got == batches


def test_a_batch_waits_for_its_oldest_requests_delay():
    queue = make(SECOND)
    jobs = fill(queue, job(at=10.0), job(at=10.5))
    assert queue.take(10.9) == 11.0
    assert queue.take(11.0) == jobs


@pytest.mark.parametrize(("batching", "rows"), [("", [4, 4]), ("preferred_batch_size: 2", [1, 1])])
def test_a_preferred_size_does_not_wait(batching, rows):
    queue = make(f"{SECOND} {batching}")
    jobs = fill(queue, *map(job, rows))
    assert queue.take(0.0) == jobs


def test_after_the_delay_the_largest_batch_runs():
    queue = make(f"{SECOND} preferred_batch_size: [2, 8]")
    jobs = fill(queue, job(), job(), job())
    assert queue.take(1.0) == jobs


def test_shapes_and_optional_inputs_form_groups():
    queue = make()
    a, b, c, d = fill(queue, job(width=3), job(width=5), job(width=3, optional=True), job(width=3))
    assert drain(queue) == [[a, d], [b], [c]]


def test_a_full_group_passes_one_that_still_waits():
    queue = make(SECOND)
    _, full = fill(queue, job(width=3), job(8, width=5))
    assert (queue.take(0.0), queue.take(0.0)) == ([full], 1.0)


def test_ragged_inputs_share_a_batch():
    queue = make(more="allow_ragged_batch: true")
    jobs = fill(queue, job(width=3), job(width=5))
    assert drain(queue) == [jobs]


def test_priorities():
    queue = make(LEVELS)
    default, beyond, urgent = fill(queue, job(8), job(8, priority=9), job(8, priority=1))
    assert drain(queue) == [[urgent], [default], [beyond]]


def test_max_queue_size_counts_per_level():
    policies = "default_queue_policy { max_queue_size: 2 }"
    policies += "priority_queue_policy { key: 1 value { max_queue_size: 1 } }"
    queue = make(f"{LEVELS} {policies}")
    fill(queue, job(), job(), job(priority=1))
    for priority in (1, 2):
        with pytest.raises(RequestError, match="max_queue_size") as error:
            queue.push(job(priority=priority))
        assert error.value.code == Code.UNAVAILABLE


@pytest.mark.parametrize("batching", [None, ""])
def test_by_default_ten_thousand_small_requests_are_admitted(batching):
    queue = make(batching)
    fill(queue, *(job() for _ in range(10_000)))
    with pytest.raises(RequestError, match="max_queued_requests"):
        queue.push(job())


def test_bytes_are_bounded_but_one_request_always_fits():
    queue = make(max_queued_bytes=100)
    queue.push(job(width=1000))
    with pytest.raises(RequestError, match="max_queued_bytes"):
        queue.push(job())
    drain(queue)
    assert len(fill(queue, job(), job())) == len(queue)


@pytest.mark.parametrize(
    ("default", "override", "asked", "seconds"),
    [(0, True, 500, 0.0005), (900, True, 500, 0.0005), (900, True, 999, 0.0009), (0, False, 5, 0)],
)
def test_a_request_may_only_shorten_its_timeout(default, override, asked, seconds):
    policy = f"default_timeout_microseconds: {default} allow_timeout_override: {override}"
    assert make(f"default_queue_policy {{ {policy} }}").push(job(timeout_us=asked)) == seconds


def test_a_delayed_request_goes_behind_the_others():
    queue = make("default_queue_policy { timeout_action: DELAY }")
    late, on_time = fill(queue, job(8), job(8))
    assert not queue.time_out(late)
    (newer,) = fill(queue, job(8))
    assert drain(queue) == [[on_time], [newer], [late]]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_lost_repeated_or_mixed(seed):
    chance = random.Random(seed)
    queue, waiting = make(f"{SECOND} {LEVELS} preferred_batch_size: [3, 6]"), set()
    for now in [step / 10 for step in range(300)] + [99.0] * 300:
        if now < 99 and chance.random() < 0.7:
            sizes = chance.randint(1, 8), chance.randint(1, 3)
            waiting |= set(fill(queue, job(*sizes, at=now, priority=chance.randint(0, 2))))
        elif waiting and chance.random() < 0.2:
            queue.remove(waiting.pop())
        elif waiting and isinstance(batch := queue.take(now), list):
            assert len(set(batch)) == len(batch) > 0 and set(batch) <= waiting
            assert sum(each.rows for each in batch) <= 8
            assert len({each.request.inputs["X"].shape[1] for each in batch}) == 1
            waiting -= set(batch)
        assert len(queue) == len(waiting)
    assert not waiting
