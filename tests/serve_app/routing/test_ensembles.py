import numpy as np
import pytest

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.scan import scan
from tests.support import pipelines
from tests.support.client import Gate, background, given, until
from tests.support.pipelines import DECOUPLED, add, ensemble, step, stream
from tests.support.repository import io, tensor

X = {"X": np.int32([5])}
PAIR = io() + tensor("input", "W", more="optional: true")


@pytest.fixture
def repo(repo):
    repo.each("double", io(), "reply(Y=get(r) * 2)")
    repo.each("sum", PAIR, "reply(Y=sum(t.as_numpy() for t in r.inputs()))")
    pipelines.counter(repo)
    return repo


def test_a_nested_diamond_in_any_order(repo, serve):
    steps = (
        step("sum", {"X": "a", "W": "b"}, "Y"),
        step("double", "a", "b"),
        step("double", "X", "a"),
    )
    ensemble(repo, "inner", io(), *steps)
    ensemble(repo, "a_outer", io(), step("inner", "t", "Y"), step("inner", "X", "t", version=1))
    client = serve()
    assert client.infer("a_outer", X)["Y"] == 5 * 36
    reply = client.post("a_outer", given("X", "INT32", [1], [1]), parameters={"sequence_id": 4})[1]
    assert reply["parameters"] == {"sequence_id": 4, "sequence_start": False, "sequence_end": False}
    assert client.call("/v2/models/a_outer")[1]["platform"] == "ensemble"
    assert client.is_ready("/v2/models/a_outer/ready")


def test_independent_steps_run_at_once(repo, serve, tmp_path):
    for name in "ab":
        repo.gated(name)
    config = "max_batch_size: 1" + "".join(
        tensor("input", name, "BYTES") + tensor("output", f"{name}_out", dims=[3]) for name in "ab"
    )
    ensemble(repo, "e", config, step("a", "a", "a_out"), step("b", "b", "b_out"))
    gates = {name: Gate(tmp_path / name) for name in "ab"}
    answer = background(serve().infer, "e", {name: g.input["X"] for name, g in gates.items()})
    until(lambda: all(gate.reached for gate in gates.values()))
    for gate in gates.values():
        gate.open()
    assert answer.result().keys() == {"a_out", "b_out"}


def test_optional_inputs_and_only_the_steps_that_are_needed(repo, serve):
    repo.each("broken", io(), "1 / 0")
    steps = step("sum", {"X": "X", "W": "W"}, "Y"), step("broken", "X", "Z")
    ensemble(repo, "e", PAIR + tensor("output", "Z"), *steps)
    client = serve()
    assert client.infer("e", X, outputs=["Y"]) == {"Y": 5}
    assert client.infer("e", X | {"W": np.int32([1])}, outputs=["Y"]) == {"Y": 6}
    with pytest.raises(
        Exception, match=r"INTERNAL.*ensemble 'e', step 'broken': ZeroDivisionError"
    ):
        client.infer("e", X)


def test_id_and_parameters_are_forwarded(repo, serve):
    repo.each(
        "seen", io(out="BYTES"), "reply(Y=text([r.request_id(), r.parameters(), r.timeout()]))"
    )
    ensemble(repo, "e", io(out="BYTES"), step("seen", "X", "Y"))
    seen = serve().told("e", request_id="r", parameters={"k": 1}, timeout=9)
    assert seen == ["r", '{"k":1}', 9]


def test_a_batch_of_one_is_implied_between_models_that_batch_and_others(repo, serve):
    repo.each("batched", "max_batch_size: 4" + io(), "reply(Y=get(r) + get(r).ndim)")
    ensemble(repo, "e", io(), step("batched", "X", "t"), step("double", "t", "Y"))
    assert serve().infer("e", X)["Y"].tolist() == [14]


def test_a_step_is_checked_like_any_request(repo, serve):
    repo.each("liar", io(), "reply(Y=np.float32([1]))")
    ensemble(repo, "e", io(), step("liar", "X", "t"), step("double", "t", "Y"))
    with pytest.raises(Exception, match="step 'double': input 'X' has datatype 'FP32'"):
        serve().infer("e", X)


@pytest.mark.parametrize(
    ("steps", "n", "expected"),
    [
        ([step("count", "X", "i"), step("double", "i", "Y")], 200, list(range(0, 400, 2))),
        ([step("count", "X", "i"), step("sum", {"X": "i", "W": "X"}, "Y")], 3, [3, 4, 5]),
        ([step("count", "X", "i"), step("count", "i", "Y")], 4, [0, 0, 1, 0, 1, 2]),
        ([step("count", "X", "Y")], 0, []),
        ([step("count", "X", "Y")], -2, [0, 1, "in ensemble 'e', step 'count': negative"]),
    ],
    ids=["a step for each", "with an input", "nested", "none", "an error"],
)
def test_decoupled_steps(repo, serve, steps, n, expected):
    ensemble(repo, "e", io(), *steps)
    assert stream(serve(), "e", [({"X": np.int32([n])}, {})]) == expected


LATER_IS_FASTER = """
    def execute(self, requests):
        for r in requests:
            flags = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            arguments, send = (reply(Y=get(r)), flags), r.get_response_sender().send
            threading.Timer(0.3 - get(r).item() / 20, send, arguments).start()
"""


def test_a_stream_keeps_its_order_through_a_step_that_does_not(repo, serve):
    repo.python("shuffle", io(), LATER_IS_FASTER)
    ensemble(repo, "e", io(), step("count", "X", "i"), step("shuffle", "i", "Y"))
    assert stream(serve(), "e", [(X, {})]) == [0, 1, 2, 3, 4]


def test_a_sequence_keeps_its_order_through_a_step_that_does_not(repo, serve):
    repo.python("shuffle", "max_batch_size: 2" + io(), LATER_IS_FASTER)
    pipelines.total(repo)
    config = "max_batch_size: 2" + io(out_dims=[2])
    ensemble(repo, "e", config, step("shuffle", "X", "t"), step("total", "t", "Y"))
    client = serve()
    requests = [
        ({"X": np.int32([[n]])}, {"sequence_id": 1, "sequence_start": n == 1}) for n in range(1, 5)
    ]
    assert stream(client, "e", requests) == [1, 3, 6, 10]
    assert add(client, 1, 5, "e", "http", end=True)[0] == 15


def test_a_sequence_does_not_skip_a_request_that_was_cancelled_on_its_way(repo, serve):
    repo.each(
        "slow", "max_batch_size: 2" + io(), "(time.sleep(get(r).item() == 10), reply(Y=get(r)))[1]"
    )
    pipelines.total(repo)
    config = "max_batch_size: 2" + io(out_dims=[2])
    ensemble(repo, "e", config, step("slow", "X", "t"), step("total", "t", "Y"))
    client = serve()
    add(client, 1, 1, "e", start=True)
    with pytest.raises(Exception, match="DEADLINE"):
        add(client, 1, 10, "e", client_timeout=0.5)
    last = background(add, client, 1, 100, "e")
    assert "cancelled" in str(last.exception()) if last.exception() else last.result()[0] == 111


def test_an_error_downstream_comes_after_the_responses_before_it(repo, serve):
    repo.each("picky", io(), "reply(Y=get(r) + 0 // (3 - get(r).item()))")
    repo.python("shuffle", io(), LATER_IS_FASTER)
    steps = step("count", "X", "i"), step("picky", "i", "j"), step("shuffle", "j", "Y")
    ensemble(repo, "e", io(), *steps)
    *good, error = stream(serve(), "e", [(X, {})])
    assert good == [0, 1, 2] and "step 'picky'" in error


def test_a_model_that_streams_from_execute_can_feed_itself(repo, serve):
    pipelines.thrice(repo)
    ensemble(repo, "e", io(dims=[-1]), step("thrice", "X", "t"), step("thrice", "t", "Y"))
    assert stream(serve(), "e", [({"X": np.full(600_000, 7, np.int32)}, {})]) == [7] * 9


def test_a_step_can_start_and_end_a_sequence(repo, serve):
    body = """
        def execute(self, requests):
            for n in (1, 2, 3):
                said = {"sequence_id": 9, "sequence_start": n == 1, "sequence_end": n == 3}
                response = pb.InferenceResponse([pb.Tensor("Y", np.int32([n]))], parameters=said)
                requests[0].get_response_sender().send(response, flags=n // 3)
    """
    repo.python("frames", io() + DECOUPLED, body)
    pipelines.total(repo)
    ensemble(repo, "e", io(out_dims=[2]), step("frames", "X", "t"), step("total", "t", "Y"))
    # The last response carries the final flag, so no empty one follows.
    assert stream(serve(), "e", [(X, {"enable_empty_final_response": True})]) == [1, 3, 6]


@pytest.mark.parametrize(
    ("config", "steps", "says"),
    [
        (
            io(),
            [step("double", "t", "Y")],
            r"pbtxt:4: step 1 \(double\) takes tensor 't', which is no",
        ),
        (io(), [step("double", "X", "t")], "pbtxt:2: no step gives output 'Y'"),
        (
            io(),
            [step("double", "X", "Y")] * 2,
            r"pbtxt:5: step 2 .* 'Y', which already comes from step 1",
        ),
        (
            io(),
            [step("sum", "Y", "t"), step("double", "t", "Y")],
            r"cycle: step .* -> '[tY]' -> step",
        ),
        (io(), [step("nobody", "X", "Y")], r"step 1 \(nobody\) cannot run: no such model"),
        (
            io(),
            [step("double", "X", "Y", version=0)],
            r"model_version is 0, but those loaded are \[1\]",
        ),
        (io(), [step("e", "X", "Y")], "contain one another: e -> e"),
        (io(), [step("sum", {"W": "X"}, "Y")], r"step 1 \(sum\) needs input 'X'"),
        (io(), [step("double", {"Q": "X"}, "Y")], "has no input 'Q' for tensor 'X'"),
        (io(), [step("double", "X", {"Q": "Y"})], "has no output 'Q' for tensor 'Y'"),
        (
            io("FP32", out="INT32"),
            [step("double", "X", "Y")],
            r"\(double\) takes tensor 'X' as INT32",
        ),
        (
            io(out_dims=[3]),
            [step("double", "X", "Y")],
            r"'Y' in shape \[3\], but step 1 \(double\)",
        ),
        (
            io(),
            [
                step("count", "X", "a"),
                step("count", "X", "b"),
                step("sum", {"X": "a", "W": "b"}, "Y"),
            ],
            r"step 3 \(sum\) mixes the streams",
        ),
        (io() + "instance_group {}", [step("double", "X", "Y")], "no instance_group"),
    ],
)
def test_load_errors_name_the_step_and_the_tensor(repo, serve, config, steps, says):
    ensemble(repo, "e", config, *steps)
    with pytest.raises(LoadError, match=says):
        serve()


def test_loading_an_ensemble_by_name_loads_its_steps(repo):
    ensemble(repo, "e", io(), step("double", "X", "Y"))
    settings = Settings(model_repository=repo.path, model_control_mode="explicit", load_model="e")
    assert [id.name for id in scan(settings)] == ["e", "double"]


def test_a_step_that_writes_to_its_input_changes_no_others(repo, serve):
    repo.each("same", io())
    repo.each("writes", io(), "reply(Y=get(r).__iadd__(100))")
    repo.each("adds", io() + tensor("input", "Z"), "reply(Y=get(r) + get(r, 'Z'))")
    steps = (
        step("same", "X", "t"),
        step("writes", "t", "u"),
        step("adds", {"X": "t", "Z": "u"}, "Y"),
    )
    ensemble(repo, "e", io(), *steps)
    assert serve().infer("e", {"X": np.int32([1])})["Y"] == 102
