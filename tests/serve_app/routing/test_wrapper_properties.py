"""What stands in front of models, in any order of their answers: ordering, cache and ensembles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.core.errors import Code
from serve_app.core.messages import Response, cancellation, failure
from serve_app.repository.ensemble_plan import StepModel, plan_ensemble
from serve_app.routing.cache import CachedModel, ResponseCache
from serve_app.routing.ensemble import Ensemble
from serve_app.routing.ordering import InOrder
from tests.support.in_memory import config_of, model_of
from tests.support.properties import seeded
from tests.support.repository import io, tensor
from tests.support.simulation import HeldModel, Simulation

SCRIPTS = st.lists(
    st.tuples(
        st.sampled_from(["submit", "submit", "answer", "answer", "answer", "turn", "cancel"]),
        st.integers(0, 11),
    ),
    min_size=8,
    max_size=30,
)
NUMBERS = st.sets(st.integers(0, 7), max_size=4)


def adder(failing, at_once, streams=False, step=1):
    """Y is `step` more than the sum of its inputs. A stream has 1 more, then 2 more."""

    def answers(request):
        total = sum(request.inputs.values())
        for more in (1, 2) * streams:
            yield Response({"Y": total + more}, final=False)
        if request.cancelled and int(request.id) % 2:  # A model need not heed it.
            yield cancellation()
        elif int(request.id) in failing:
            yield failure("the model failed", Code.INTERNAL)
        else:
            yield Response({} if streams else {"Y": total + step})

    return HeldModel(answers, lambda request: int(request.id) in at_once)


async def play(world, script, submit, models):
    for event, choice in script:
        if event == "submit":
            submit(choice)
        elif event == "answer":
            if busy := [model for model in models if model.held]:
                busy[choice % len(busy)].release(choice // len(busy))
        elif event == "cancel":
            world.cancel(choice)
        else:
            await world.turn(choice)
    return await world.finish(lambda: [model.release() for model in models])


def values(responses):
    return [response.outputs["Y"].item() for response in responses if response.outputs]


@seeded(50)
@given(SCRIPTS, NUMBERS, NUMBERS, st.booleans())
def test_ordered_answers_leave_as_their_requests_came(script, failing, at_once, streams):
    world, model = Simulation(), adder(failing, at_once, streams)
    ordered, order = InOrder(model), []

    class Noting:
        def submit(self, request, respond):
            def note(response):
                order.extend([int(request.id)] * (response.error is None))
                respond(response)

            ordered.submit(request, note)

    async def scenario():
        finals = await play(world, script, lambda _: world.submit(Noting()), [model])
        assert order == sorted(order)
        for number, final in enumerate(finals):
            expected = [number + 1, number + 2] if streams else [number + 1] * (not final.error)
            assert values(world.responses[number]) == expected

    world.run(scenario())


@seeded(50)
@given(SCRIPTS, NUMBERS, NUMBERS, st.sampled_from([0, 1000, 2000, 10**6]))
def test_the_cache_answers_as_the_model_would(script, failing, at_once, capacity):
    world, cache = Simulation(), ResponseCache(lambda: capacity)
    models = [adder(failing, at_once, step=step) for step in (1, 2)]
    steps = []
    fronts = [
        CachedModel(cache, model_of(config_of(io()))._counter, model, False) for model in models
    ]
    cache.add_owners(fronts)

    def submit(choice):
        world.submit(fronts[choice < 2], choice % 2, (1, 2) if choice % 3 else (2, 1))
        steps.append(1 + (choice < 2))
        assert cache.used <= capacity

    async def scenario():
        finals = await play(world, script, submit, models)
        for request, step, final in zip(world.requests, steps, finals, strict=True):
            if final.error is None:
                assert final.outputs["Y"].tolist() == (request.inputs["X"] + step).tolist()
            else:
                assert request.cancelled or int(request.id) in failing
        cache.remove_owners(set(fronts))
        assert cache.used == 0

    world.run(scenario())


def diamond(kind, servables):
    """Step a feeds b and c, which feed d. `kind` is more of a's config."""
    feeds = {"a": {"X": "X"}, "b": {"X": "a"}, "c": {"X": "a"}, "d": {"X": "b", "W": "c"}}
    steps, models = "", {}
    for (name, inputs), servable in zip(feeds.items(), servables, strict=True):
        more = {"a": kind, "d": tensor("input", "W")}.get(name, "")
        models[name] = model_of(config_of(io() + more, name), servable)
        maps = "".join(f'input_map {{ key: "{k}" value: "{v}" }}' for k, v in inputs.items())
        maps += f'output_map {{ key: "Y" value: "{name.replace("d", "Y")}" }}'
        steps += f'step {{ model_name: "{name}" model_version: -1 {maps} }}'
    config = config_of(f"{io()} ensemble_scheduling {{ {steps} }}")
    plan = plan_ensemble(config, lambda name, _: StepModel(models[name].id, models[name].config))
    return Ensemble("m", config, plan, {n: x.direct for n, x in enumerate(models.values())})


KINDS = {
    "plain": "",
    "sequence": "sequence_batching {}",
    "stream": "model_transaction_policy { decoupled: true }",
}


@pytest.mark.parametrize("kind", KINDS)
@seeded(40)
@given(
    SCRIPTS,
    st.lists(st.tuples(st.sets(st.integers(0, 9), max_size=1), NUMBERS), min_size=4, max_size=4),
)
def test_an_ensemble_gives_each_request_its_own_result(kind, script, habits):
    world, streams = Simulation(), kind == "stream"
    models = [adder(*habit, streams and not index) for index, habit in enumerate(habits)]
    failing = set().union(*(failing for failing, _ in habits))

    async def scenario():
        ensemble = diamond(KINDS[kind], models)

        def submit(choice):
            world.submit(ensemble, shape=(1,), correlation_id=1 + choice % 2)

        finals = await play(world, script, submit, models)
        for number, final in enumerate(finals):
            expected = [2 * (number + more + 1) + 1 for more in (1, 2)[: 1 + streams]]
            got = values(world.responses[number])
            if final.error is None:
                assert got == expected and number not in failing
            else:
                assert got == expected[: len(got)]
                assert world.requests[number].cancelled or number in failing
        assert not ensemble._executions and not ensemble.latest_in_sequence

    world.run(scenario())
