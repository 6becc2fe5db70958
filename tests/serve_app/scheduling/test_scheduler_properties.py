"""Nothing is lost, run twice or mixed up, in any order of arrival, cancel, timeout and failure."""

import copy
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from serve_app.config.serve_options import ServeOptions
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import SEQUENCE_END, SEQUENCE_START, Response
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.executions import ExecutionCounters
from serve_app.scheduling.padding import PaddedExecutor, Padding
from serve_app.scheduling.scheduler import Scheduler
from serve_app.scheduling.sequence_inputs import SequenceInputs
from serve_app.scheduling.sequences import SequenceBatcher
from serve_app.scheduling.slot_queue import SlotQueue
from serve_app.telemetry.recorder import ModelCounters
from tests.support.in_memory import config_of
from tests.support.properties import seeded
from tests.support.repository import io
from tests.support.simulation import HeldInstances, Simulation

DELAY = "max_queue_delay_microseconds: 2000000"
TIMEOUT = "default_timeout_microseconds: 3000000 allow_timeout_override: true"
BATCHING = [
    "",
    "dynamic_batching {}",
    f"dynamic_batching {{ {DELAY} }}",
    f"dynamic_batching {{ {DELAY} preferred_batch_size: [2, 3] }}",
    f"dynamic_batching {{ {DELAY} default_queue_policy {{ {TIMEOUT} max_queue_size: 3 }} }}",
    f"dynamic_batching {{ {DELAY} priority_levels: 2 default_priority_level: 2"
    f" default_queue_policy {{ {TIMEOUT} timeout_action: DELAY }} }}",
]


class Echo:
    """Y is X. It notes its batches, and fails a batch when told to."""

    is_ready = None

    def __init__(self):
        self.batches, self.failed, self.failing = [], set(), False

    def execute(self, batch, open_stream):
        self.batches.append([(job.request, job.request.inputs["X"].shape) for job in batch])
        if self.failing:
            self.failing = False
            self.failed |= {job.request for job in batch}
            raise RequestError("the model failed", Code.INTERNAL)
        responses = [Response(self.outputs(job.request.inputs)) for job in batch]
        if len(self.batches) % 3:
            return responses
        for job, response in zip(batch, responses, strict=True):
            open_stream(job)(response)
        return [None] * len(batch)

    def outputs(self, inputs):
        return {"Y": inputs["X"]}

    @property
    def ran(self):
        return [request for batch in self.batches for request, _ in batch]


class Chain(Echo):
    """Y is the X of the request before, which is its state."""

    def outputs(self, inputs):
        return {"Y": inputs["IN"], "OUT": inputs["X"]}


def scheduler_of(queue, executor, instances, count=1):
    return Scheduler(
        queue,
        executor,
        [copy.copy(instances) for _ in range(count)],
        ExecutionCounters(ModelCounters(), "", True),
    )


def events(*arrivals):
    arrival = st.tuples(st.just("submit"), st.sampled_from(arrivals))
    other = st.tuples(st.sampled_from(["cancel", "run", "run", "fail", "wait"]), st.integers(0, 9))
    return st.lists(st.tuples(arrival | other, st.booleans()), min_size=10, max_size=30)


async def play(world, script, servable, model, instances):
    for (event, detail), turns in script:
        if event == "submit":
            world.submit(servable, **detail)
        elif event == "cancel":
            world.cancel(detail)
        elif event == "wait":
            world.now += detail / 2
        else:
            model.failing = event == "fail"
            instances.release(detail)
        await world.turn(2 * turns)
    finals = await world.finish(instances.release)
    assert servable.unfinished == 0
    ran = model.ran
    for request, response in zip(world.requests, finals, strict=True):
        code = response.error and response.error.code
        assert ran.count(request) == (code in (None, Code.INTERNAL))
        assert (code == Code.INTERNAL) == (request in model.failed)
    return finals


@seeded(100)
@given(
    st.sampled_from(BATCHING),
    st.booleans(),
    st.integers(1, 2),
    events(
        *[{"shape": (rows, width)} for rows in (1, 2, 4) for width in (1, 2, 90)],
        {"shape": (1, 200), "priority": 1},
        {"shape": (1, 1), "timeout_us": 1_000_000, "root_request_id": 7},
    ),
)
def test_each_request_gets_its_own_answer_from_a_valid_batch(batching, pads, count, script):
    world, model, instances = Simulation(), Echo(), HeldInstances()
    config = config_of("max_batch_size: 4" + io(dims=[-1]) + batching)
    if pads and batching and "preferred" not in batching:
        del config.dynamic_batching.preferred_batch_size[:]  # Only then are batches narrowed.
    options = ServeOptions(padding={"X": -1}, trim={"Y": [1]}, max_queued_requests=8)
    padding = Padding(config, options, on_cpu=True) if pads and batching else None
    shapes = [detail["shape"] for (event, detail), _ in script if event == "submit"]

    async def scenario():
        executor = PaddedExecutor(padding, model) if padding else model
        scheduler = scheduler_of(BatchQueue(config, options, padding), executor, instances, count)
        finals = await play(world, script, scheduler, model, instances)
        for number, response in enumerate(finals):
            if response.error is None:
                assert np.array_equal(response.outputs["Y"], np.full(shapes[number], number))
            elif response.error.code == Code.CANCELLED:
                assert world.requests[number].cancelled
        for batch in model.batches:
            rows, widths = zip(*(shape for _, shape in batch), strict=True)
            assert sum(rows) <= 4 and len(set(widths)) == 1 and (batching or len(batch) == 1)

    world.run(scenario())


def sequence_batcher(direct, model, instances):
    config = config_of(
        f"max_batch_size: 2 {io()} sequence_batching {{ max_sequence_idle_microseconds: 4000000"
        ' state { input_name: "IN" output_name: "OUT" data_type: TYPE_INT32 dims: 1 }'
        f" direct {{ {DELAY} minimum_slot_utilization: 1 }} }}"
    )
    inputs = SequenceInputs(config, Path())
    oldest = config_of(f"max_batch_size: 2 {io()} dynamic_batching {{ {DELAY} }}")
    queue = SlotQueue(config, inputs.filler) if direct else BatchQueue(oldest, ServeOptions())
    inner = scheduler_of(queue, model, instances)
    return SequenceBatcher(config, ServeOptions(max_queued_requests=6), inputs, inner)


FLAGS = [SEQUENCE_START, SEQUENCE_START, 0, 0, SEQUENCE_END, SEQUENCE_START | SEQUENCE_END]


@seeded(100)
@given(
    st.booleans(),
    events(
        *[{"correlation_id": id, "flags": flags} for id in (1, 1, 2, "1") for flags in FLAGS],
        {"correlation_id": 3, "flags": SEQUENCE_START, "timeout_us": 1_000_000},
    ),
)
def test_a_sequence_runs_in_order_on_its_own_state(direct, script):
    world, model, instances = Simulation(), Chain(), HeldInstances()

    async def scenario():
        batcher = sequence_batcher(direct, model, instances)
        finals = await play(world, script, batcher, model, instances)
        states = {}
        for number, (request, response) in enumerate(zip(world.requests, finals, strict=True)):
            if request.flags & SEQUENCE_START and request in model.ran:
                states[request.correlation_id] = 0
            if response.error is None:
                assert {name: y.item() for name, y in response.outputs.items()} == {
                    "Y": states[request.correlation_id]
                }
                states[request.correlation_id] = number
        await world.turn(3, seconds=10)
        assert not batcher._sequences

    world.run(scenario())


def test_a_late_cancel_spares_a_new_sequence_with_the_same_id():
    world, instances = Simulation(), HeldInstances()

    async def scenario():
        batcher = sequence_batcher(True, Chain(), instances)
        world.submit(batcher, correlation_id=1, flags=SEQUENCE_START)
        world.submit(batcher, correlation_id=1)
        world.cancel(1)
        world.submit(batcher, correlation_id=1, flags=SEQUENCE_START)
        world.submit(batcher, correlation_id=1)
        world.cancel(0)
        finals = await world.finish(instances.release)
        assert [response.error is None for response in finals] == [False, False, True, True]

    world.run(scenario())
