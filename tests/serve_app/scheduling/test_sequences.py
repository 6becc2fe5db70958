import io as streams
import time

import numpy as np
import pytest
import torch
from onnx import TensorProto as T
from onnx.helper import make_node

from serve_app.core.errors import LoadError
from tests.support import pipelines
from tests.support.client import Gate, background, until
from tests.support.pipelines import CONTROLS, DECOUPLED, add, stream
from tests.support.repository import io, tensor

STRATEGIES = ["direct {}", "oldest { max_candidate_sequences: 2 }"]
PATIENT = "max_sequence_idle_microseconds: 60000000 "


def sequences(text):
    return f"sequence_batching {{ {text} }}\n"


@pytest.mark.parametrize("strategy", [*STRATEGIES, "oldest { preserve_ordering: true }"])
def test_interleaved_sequences_and_the_backlog(repo, serve, strategy):
    pipelines.total(repo, strategy=strategy)
    client = serve()
    assert [add(client, 1, 1, start=True)[0], add(client, "1", 10, start=True)[0]] == [1, 10]
    third = background(add, client, 2**64 - 1, 100, protocol="http", start=True)
    until(lambda: client.server.queued("total"))
    assert add(client, "1", 20, protocol="http")[0] == 30 and not third.done()
    assert add(client, 1, 2, end=True)[0] == 3
    assert third.result()[0] == 100
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*sequence 1 .* has ended"):
        add(client, 1, 1)
    assert add(client, "1", 5, start=True)[0] == 5


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_many_sequences_on_few_slots_keep_their_order(repo, serve, strategy):
    pipelines.total(repo, strategy=strategy)
    client = serve()

    def run(id):
        flags = [{"sequence_start": n % 10 == 0, "sequence_end": n % 10 == 9} for n in range(20)]
        return stream(
            client, "total", [({"X": np.int32([[id]])}, {"sequence_id": id} | f) for f in flags]
        )

    calls = {id: background(run, id) for id in range(1, 9)}
    for id, call in calls.items():
        assert call.result() == list(range(id, 11 * id, id)) * 2


def test_direct_keeps_each_sequence_in_its_row(repo, serve):
    id = 'control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID '
    id += "data_type: TYPE_STRING } }"
    config = "max_batch_size: 4" + io(out="BYTES") + sequences(CONTROLS + id + PATIENT)
    rows = "[[str(get(q, n).item()) for n in ('ID', 'START', 'END', 'READY')] for q in requests]"
    repo.each("m", config, f"reply(Y=text({rows})[None])")
    client = serve()

    def ask(id, **flags):
        return client.told("m", {"X": np.int32([[1]])}, sequence_id=id, **flags)

    empty = ["b''", "0", "5.0", "False"]
    assert ask("a", sequence_start=True) == [["b'a'", "1", "5.0", "True"]]
    assert ask("b", sequence_start=True) == [empty, ["b'b'", "1", "5.0", "True"]]
    assert ask("a", sequence_end=True) == [["b'a'", "0", "7.0", "True"]]
    assert ask("b") == [empty, ["b'b'", "0", "5.0", "True"]]
    with pytest.raises(Exception, match="needs a string"):
        ask(5, sequence_start=True)


@pytest.mark.parametrize(
    "strategy",
    [
        "direct { minimum_slot_utilization: 1 max_queue_delay_microseconds: 60000000 }",
        "oldest { max_queue_delay_microseconds: 60000000 }",
    ],
)
def test_sequences_share_a_batch(repo, serve, strategy):
    config = "max_batch_size: 2" + io() + sequences(strategy)
    repo.each("m", config, "reply(Y=np.int32([[len(requests)]]))")
    client = serve()
    calls = [background(add, client, id, 0, "m", start=True) for id in (1, 2)]
    assert [call.result() for call in calls] == [[2], [2]]


@pytest.mark.parametrize(
    ("options", "rows", "says"),
    [
        ({}, 1, "needs a sequence_id"),
        ({"sequence_id": 4}, 1, "was never started"),
        ({"sequence_id": 4, "sequence_start": True}, 2, "batch size must be 1"),
        ({"sequence_id": "é" * 65, "sequence_start": True}, 1, "128 bytes"),
    ],
)
def test_wrong_requests(repo, serve, options, rows, says):
    pipelines.total(repo)
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{says}"):
        serve().infer("total", {"X": np.ones((rows, 1), np.int32)}, **options)


def test_an_idle_sequence_expires_after_a_second_and_frees_its_slot(repo, serve):
    repo.each("m", "max_batch_size: 1" + io() + sequences(""))
    client, started = serve(), time.monotonic()
    add(client, 1, 1, "m", start=True)
    add(client, 2, 1, "m", start=True)
    assert time.monotonic() - started > 0.99
    with pytest.raises(Exception, match="expired after 1 s idle"):
        add(client, 1, 1, "m")


def test_the_backlog_is_bounded_and_times_out(repo, serve):
    files = {"serve.yaml": "max_queued_requests: 1"}
    pipelines.total(repo, strategy="oldest { max_candidate_sequences: 1 }", files=files)
    client = serve()
    add(client, 1, 1, start=True)
    with pytest.raises(Exception, match=r"UNAVAILABLE.*waiting for a slot"):
        add(client, 2, 1, start=True, timeout=1000)
    waiting = background(add, client, 3, 7, start=True)
    until(lambda: client.server.queued("total"))
    with pytest.raises(Exception, match=r"UNAVAILABLE.*full"):
        add(client, 4, 1, start=True)
    assert (add(client, 1, 1, end=True)[0], waiting.result()[0]) == (2, 7)


@pytest.mark.parametrize("cancelled", [1, 2], ids=["behind its own", "behind another"])
def test_a_sequence_never_goes_on_without_a_cancelled_request(repo, serve, tmp_path, cancelled):
    repo.gated(more=sequences(PATIENT))
    client, gate = serve(), Gate(tmp_path / "gate")
    client.infer("gated", Gate.OPEN, sequence_id=2, sequence_start=True)
    running = gate.enter(client, sequence_id=1, sequence_start=True)
    with pytest.raises(Exception, match="DEADLINE"):
        client.infer("gated", Gate.OPEN, sequence_id=cancelled, client_timeout=0.3)
    until(lambda: cancelled not in client.server.loaded["gated", 1].servable._sequences)
    gate.open()
    running.result()
    with pytest.raises(Exception, match="was cancelled"):
        client.infer("gated", Gate.OPEN, sequence_id=cancelled)
    assert client.infer("gated", Gate.OPEN, sequence_id=3 - cancelled)["Y"][0, 1] == 3


def state(names, initial):
    given = f"initial_state {{ data_type: TYPE_INT32 dims: 1 {initial} }}" if initial else ""
    fields = 'input_name: "{}" output_name: "{}" data_type: TYPE_INT32 dims: -1'.format(*names)
    return f"state {{ {fields} {given} }}"


def onnx_accumulator(repo, config):
    spec = (T.INT32, ["n", "m"])
    nodes = [make_node("Add", ["X", "S"], ["Y"]), make_node("Identity", ["Y"], ["NEXT"])]
    return repo.onnx(
        "m", nodes, {"X": spec, "S": spec}, {"Y": spec, "NEXT": spec}, config(("S", "NEXT"))
    )


class Accumulator(torch.nn.Module):
    def forward(self, x, total):
        total += x
        return total, total


def torch_accumulator(repo, config):
    file = streams.BytesIO()
    torch.jit.save(torch.jit.script(Accumulator()), file)
    return repo.add("m", config(("S__1", "NEXT__1")), {"1/model.pt": file.getvalue()})


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("model", [onnx_accumulator, torch_accumulator])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("initial", "base"), [("", 0), ("zero_data: true", 0), ('data_file: "s"', 100)]
)
def test_implicit_state(repo, serve, model, strategy, initial, base):
    model(
        repo,
        lambda n: "max_batch_size: 2" + io() + sequences(strategy + PATIENT + state(n, initial)),
    )
    repo.add("m", None, {"initial_state/s": np.int32(100).tobytes()})
    client = serve()
    steps = [(1, 1, True), (2, 10, True), (2, 20, False), (1, 2, False), (1, 5, True)]
    got = [add(client, id, x, "m", start=start)[0] - base for id, x, start in steps]
    assert got == [1, 10, 30, 3, 5]
    assert list(client.infer("m", {"X": np.int32([[1]])}, sequence_id=1)) == ["Y"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (state(("S", "N"), 'data_file: "absent"'), "initial_state/absent cannot be used"),
        (state(("S", "N"), 'name: "x"'), "needs zero_data or data_file"),
        (state(("X", "N"), ""), "cannot be another input"),
        (CONTROLS * 2, "two START controls"),
        ('control_input { name: "S" control {} }', "needs two values"),
        (
            'control_input { name: "S" control { kind: CONTROL_SEQUENCE_CORRID } }',
            "needs a data_type",
        ),
        ("direct { minimum_slot_utilization: 2 }", "from 0 to 1"),
    ],
)
def test_load_errors(repo, serve, text, says):
    repo.each("m", io() + sequences(text))
    with pytest.raises(LoadError, match=rf"config.pbtxt:\d+: .*{says}"):
        serve()


def test_a_decoupled_sequence_may_answer_its_first_request_last(repo, serve):
    body = """
        def execute(self, requests):
            (r,) = requests
            if r.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.sender = r.get_response_sender()
            else:
                r.get_response_sender().send(flags=1)
            self.sender.send(reply(Y=get(r)), flags=r.flags() // 2)
    """
    repo.python("m", io() + DECOUPLED + sequences(PATIENT), body)
    pipelines.ensemble(repo, "e", io(), pipelines.step("m", "X", "Y"))
    flags = [{"sequence_id": 1, "sequence_start": n == 0, "sequence_end": n == 2} for n in range(3)]
    requests, client = [({"X": np.int32([n])}, f) for n, f in enumerate(flags)], serve()
    assert stream(client, "m", requests) == stream(client, "e", requests) == [0, 1, 2]


def test_an_iterative_sequence_reschedules_its_request(repo, serve):
    body = """
        left = {}
        def execute(self, requests):
            for r in requests:
                id = r.correlation_id()
                self.left[id] = (get(r).item() if r.flags() & 1 else self.left[id]) - 1
                r.get_response_sender().send(reply(Y=np.int32([self.left[id]])), not self.left[id])
                if self.left[id]:
                    r.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    config = tensor("input", "X") + tensor("output", "Y") + DECOUPLED
    repo.python("m", config + sequences("iterative_sequence: true oldest {}" + PATIENT), body)
    assert stream(serve(), "m", [({"X": np.int32([n])}, {}) for n in (3, 2)]) == [2, 1, 0, 1, 0]
