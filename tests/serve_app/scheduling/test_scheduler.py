import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.routing.ordering import InOrder
from tests.support.client import Gate, background, given, until
from tests.support.repository import io

FOURS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n" + io()


def ask_together(client, values):
    calls = [background(client.post, "m", given("X", "INT32", [1, 1], [x])) for x in values]
    replies = [call.result() for call in calls]
    return [reply["outputs"][0]["data"] if status == 200 else status for status, reply in replies]


def test_callers_share_a_batch_and_each_gets_its_own_answer(repo, serve):
    repo.each("m", FOURS, "reply(Y=get(r) * 10 + len(requests))")
    assert ask_together(serve(), [1, 2, 3, 4]) == [[14], [24], [34], [44]]


def test_a_lone_request_runs_when_its_delay_is_over(repo, serve):
    repo.each("m", FOURS.replace("60000000", "500"), "reply(Y=get(r) * 10 + len(requests))")
    assert ask_together(serve(), [1]) == [[11]]


def test_a_bad_request_or_response_fails_alone(repo, serve):
    error = "pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.NOT_FOUND))"
    repo.each("m", FOURS, f"{{2: {error}, 3: 'junk'}}.get(get(r).item(), reply(Y=get(r)))")
    assert ask_together(serve(), [1, 2, 3, "invalid", 5]) == [[1], 404, 500, 400, [5]]


@pytest.mark.parametrize("fault", ["raise ValueError('no')", "sys.exit(1)", "return []", "return"])
def test_a_fault_of_execute_fails_its_batch_which_is_not_rerun(repo, serve, fault):
    body = f"""
        runs = 0
        def execute(self, requests):
            self.runs += 1
            if self.runs == 1:
                {fault}
            return [reply(Y=np.int32([[self.runs]])) for r in requests]
    """
    repo.python("m", FOURS, body)
    client = serve()
    assert (ask_together(client, range(4)), ask_together(client, range(4))) == (
        [500] * 4,
        [[2]] * 4,
    )


def test_a_full_queue_and_a_timeout_answer_503_while_the_model_is_busy(repo, serve, tmp_path):
    policy = "max_queue_size: 1 allow_timeout_override: true"
    repo.gated(more=f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}")
    client, gate = serve(), Gate(tmp_path / "gate")
    running = gate.enter(client)
    with pytest.raises(InferenceServerException, match=r"503.*timed out"):
        client.infer("gated", Gate.OPEN, "http", timeout=1000)
    queued = background(client.infer, "gated", Gate.OPEN)
    until(lambda: client.server.queued("gated"))
    with pytest.raises(InferenceServerException, match=r"503.*full"):
        client.infer("gated", Gate.OPEN, "http")
    gate.open()
    assert [answer.result()["Y"][0, 1] for answer in (running, queued)] == [1, 2]


def test_preserve_ordering_holds_answers_back_but_not_refusals():
    class Manual(list):
        def submit(self, request, respond):
            self.append(respond)

    inner, seen = Manual(), []
    ordered = InOrder(inner)
    for index in range(4):
        ordered.submit(Request({"X": np.int32([index])}), lambda _, index=index: seen.append(index))
    inner[3](Response())
    inner[2](failure("full", Code.UNAVAILABLE))
    inner[1](Response())
    assert seen == [2]
    inner[0](Response())
    assert seen == [2, 0, 1, 3]
