"""A model of 20 ms under more requests than it can answer, on a simulated clock."""

import pytest

from serve_app.config.serve_options import ServeOptions
from serve_app.core.messages import Response
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.executions import ExecutionCounters
from serve_app.scheduling.scheduler import Scheduler
from serve_app.telemetry.recorder import ModelCounters
from tests.support.links import config_of
from tests.support.simulation import HeldInstances, Simulation

STEP_S, STEPS = 0.02, 750


class Model:
    def __init__(self):
        self.order = []

    def execute(self, batch, open_stream):
        self.order += [int(job.request.id) for job in batch]
        return [Response() for _ in batch]


def overload(arrivals, patience_s, config=""):
    """`arrivals` a step. Gives the requests answered in time, and the order of those that ran."""
    simulation, instances, model = Simulation(), HeldInstances(), Model()
    in_time, deadlines = set(), {}

    async def scenario():
        queue = BatchQueue(config_of(config), ServeOptions())
        scheduler = Scheduler(queue, model, [instances], ExecutionCounters(ModelCounters(), "", 0))
        for step in range(STEPS):
            while (number := len(simulation.requests)) < arrivals * (step + 1):
                deadlines[number] = simulation.now + patience_s(number)
                simulation.submit(scheduler)
            await simulation.turn(2, seconds=STEP_S)
            instances.release()
            await simulation.turn(2)
            for number, deadline in list(deadlines.items()):
                if simulation.responses.get(number):
                    in_time.add(number)
                elif simulation.now > deadline - STEP_S:  # It would leave while it runs.
                    simulation.cancel(number)
                else:
                    continue
                del deadlines[number]

    simulation.run(scenario())
    return in_time, model.order


@pytest.mark.parametrize("load", [1.5, 10])
@pytest.mark.parametrize(
    "patience_s", [lambda n: 2, lambda n: 1 + n % 7 / 3], ids=["same", "mixed"]
)
def test_the_model_keeps_answering_in_time(load, patience_s):
    assert len(overload(load, patience_s)[0]) > 0.9 * STEPS


def test_a_batching_model_does_too():
    in_time, _ = overload(12, lambda n: 2, "max_batch_size: 4 dynamic_batching {}")
    assert len(in_time) > 0.9 * 4 * STEPS


def test_patient_clients_are_served_in_order():
    assert overload(3, lambda n: 1000)[1] == list(range(STEPS))


def test_patient_clients_are_not_starved_by_others_that_give_up():
    in_time, _ = overload(10, lambda n: 1000 if n % 100 == 0 else 2)
    assert in_time >= set(range(0, 10 * (STEPS - 150), 100))


@pytest.mark.parametrize(
    "config", ["dynamic_batching { preserve_ordering: true }", "sequence_batching { oldest {} }"]
)
def test_order_is_kept_where_the_config_needs_it(config):
    order = overload(10, lambda n: 2, config)[1]
    assert order == sorted(order)


def test_a_few_clients_that_leave_at_once_do_not_undo_the_protection():
    in_time, _ = overload(2, lambda number: 0.03 if number % 10 == 0 else 2)
    assert len(in_time) > 0.9 * STEPS
