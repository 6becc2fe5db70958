"""Requests of different lengths in one batch: ragged, and padded."""

import numpy as np
import pytest
from onnx import TensorProto as T
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from tests.support.client import background, until
from tests.support.repository import io, tensor

THREE_ROWS = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
SHORT, LONG = np.int32([[1, 2], [3, 4]]), np.int32([[5, 6, 7]])


def together(client, first, second):
    answer = background(client.infer, "m", first)
    until(lambda: client.server.queued("m") or answer.done())
    later = client.infer("m", second)
    return [{name: a.tolist() for name, a in got.items()} for got in (answer.result(), later)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [4, 3]),
        ("ACCUMULATED_ELEMENT_COUNT", [4, 7]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 4, 7]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0, 0]),
        ("ITEM_SHAPE", [[2], [2], [3]]),
        ("ITEM_SHAPE_FLATTEN", [2, 2, 3]),
    ],
)
def test_batch_input_and_batch_output(repo, serve, kind, expected):
    config = THREE_ROWS + tensor("input", "X", dims=[-1], more="allow_ragged_batch: true")
    config += tensor("output", "Y", dims=[-1])
    config += f'batch_input {{ kind: BATCH_{kind} target_name: "I" data_type: TYPE_INT32 '
    config += 'source_input: "X" }'
    config += (
        'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "Y" source_input: "X" }'
    )
    flat, told = (T.INT32, ["n"]), (T.INT32, ["a", "b"][: np.ndim(expected)])
    repo.onnx("m", [make_node("Neg", ["X"], ["Y"])], {"X": flat, "I": told}, {"Y": flat}, config)
    client = serve()
    stacker, seen = client.server.loaded["m", 1].backend._stacker, []
    run = stacker._run
    stacker._run = lambda inputs, names: seen.append(inputs["I"].tolist()) or run(inputs, names)
    got = together(client, {"X": SHORT}, {"X": LONG})
    assert got == [{"Y": (-SHORT).tolist()}, {"Y": (-LONG).tolist()}] and seen == [expected]


PADDED = THREE_ROWS + io(dims=[-1]) + tensor("output", "SEEN", dims=[-1])
PADDED += tensor("output", "SQUARE", dims=[-1, -1]) + tensor("output", "FIXED", dims=[3])
ANSWER = "reply(Y=get(r), SEEN=get(r), SQUARE=get(r)[:, None] * get(r)[..., None], FIXED=get(r))"


@pytest.mark.parametrize("answer", [ANSWER, f"r.get_response_sender().send({ANSWER}, 1)"])
def test_padded_requests_share_a_batch_and_get_their_own_length_back(repo, serve, answer):
    options = "{padding: {X: -1}, trim: {Y: [1], SQUARE: [1, 2], SEEN: []}}"
    repo.each("m", PADDED, answer, files={"serve.yaml": options})
    short, long = together(serve(), {"X": SHORT}, {"X": LONG})
    assert (short["Y"], long["Y"]) == (SHORT.tolist(), LONG.tolist())
    assert short["SQUARE"] == [[[1, 2], [2, 4]], [[9, 12], [12, 16]]]
    assert short["SEEN"] == short["FIXED"] == [[1, 2, -1], [3, 4, -1]]


def test_an_output_that_cannot_be_cut_back_is_an_error(repo, serve):
    files = {"serve.yaml": "{padding: {X: 0}, trim: {Y: [1]}}"}
    repo.each("m", THREE_ROWS + io(dims=[-1]), "reply(Y=np.tile(get(r), 2))", files=files)
    with pytest.raises(InferenceServerException, match=r"shape \[2, 6\] in a batch padded to 3"):
        together(serve(), {"X": SHORT}, {"X": LONG})


SOON = THREE_ROWS.replace("60000000", "300000")


def test_an_output_as_long_as_a_neighbour_by_chance_stays_whole(repo, serve, caplog):
    answer = "reply(Y=np.int32([[7, 8, get(r).shape[1]]] * len(get(r))))"
    repo.each("m", SOON + io(dims=[-1]), answer, files={"serve.yaml": "padding: {X: 0}"})
    short, long = together(serve(), {"X": SHORT}, {"X": LONG})
    assert (short["Y"], long["Y"]) == ([[7, 8, 2]] * 2, [[7, 8, 3]])
    assert "are not padded" in caplog.text and "`trim: {'Y': [1]}`" in caplog.text


@pytest.mark.parametrize(
    ("axis", "config", "pads"), [("length", THREE_ROWS, True), ("other", SOON, False)]
)
def test_onnx_pads_if_it_names_the_axis_as_the_inputs(repo, serve, caplog, axis, config, pads):
    nodes = [make_node("Neg", ["X"], ["Y"])]
    repo.onnx("m", nodes, {"X": (T.INT32, ["n", "length"])}, {"Y": (T.INT32, ["n", axis])}, config)
    repo.add("m", None, {"serve.yaml": "padding: {X: 0}"})
    got = together(serve(), {"X": SHORT}, {"X": LONG})
    assert got == [{"Y": (-SHORT).tolist()}, {"Y": (-LONG).tolist()}]
    assert ("are not padded" not in caplog.text) == pads


@pytest.mark.parametrize(("operation", "pads"), [("ReduceMean", False), ("ReduceMax", True)])
def test_a_model_whose_answer_padding_changes_is_not_padded(repo, serve, caplog, operation, pads):
    nodes = [make_node(operation, ["X"], ["Y"], axes=[1])]
    repo.onnx("m", nodes, {"X": (T.FLOAT, ["n", "length"])}, {"Y": (T.FLOAT, ["n", 1])}, SOON)
    repo.add("m", None, {"serve.yaml": "padding: {X: 0}"})
    short, _ = together(serve(), {"X": np.float32(SHORT)}, {"X": np.float32(LONG)})
    assert short["Y"] == (np.max if pads else np.mean)(SHORT, axis=1, keepdims=True).tolist()
    assert ("padding changes its output 'Y'" not in caplog.text) == pads


def test_strings_are_padded_too(repo, serve):
    answer = "reply(Y=get(r), SEEN=get(r).sum(axis=1, keepdims=True))"
    config = THREE_ROWS + io("BYTES", [-1]) + tensor("output", "SEEN", "BYTES")
    repo.each("m", config, answer, files={"serve.yaml": "{padding: {X: '_'}, trim: {Y: [1]}}"})
    short, _ = together(
        serve(), {"X": np.full((2, 1), b"a", object)}, {"X": np.full((1, 3), b"b", object)}
    )
    assert short == {"Y": [[b"a"]] * 2, "SEEN": [[b"a__"]] * 2}


@pytest.mark.parametrize(
    ("config", "options", "says"),
    [
        (io(dims=[-1]), "padding: {X: 0}", "needs dynamic_batching"),
        (THREE_ROWS + io(), "padding: {X: 0}", "no variable dimension"),
        (PADDED, "padding: {x: 0}", r"'x' is none of \['X'\]"),
        (PADDED, "trim: {Y: []}", "without padding"),
        (PADDED, "padding: {X: 0.5}", "whole numbers"),
        (PADDED, "{padding: {X: 0}, trim: {Y: [0]}}", r"axes of 'Y' are \[1\]"),
    ],
)
def test_wrong_padding_is_a_load_error(repo, serve, config, options, says):
    repo.each("m", config, files={"serve.yaml": options})
    with pytest.raises(LoadError, match=f"serve.yaml: .*{says}"):
        serve()


@pytest.mark.parametrize(
    ("kind", "lengths", "padded_to"),
    [
        ("CPU", [8, 40, 10], [40, 40, 40]),
        ("CPU", [8, 128, 10], [10, 128, 10]),
        ("CPU", [128, 8, 300], [128, 8, 300]),
        ("GPU", [8, 128, 10], [128, 128, 128]),
    ],
)
def test_on_a_cpu_far_lengths_run_apart_without_waiting_again(
    repo, serve, kind, lengths, padded_to
):
    config = THREE_ROWS + io(dims=[-1], out_dims=[1])
    repo.each(
        "m",
        config,
        "reply(Y=np.int32([get(r).shape[1:]]))",
        files={"serve.yaml": "padding: {X: 0}"},
    )
    client = serve(kind=kind)
    answers = [background(client.infer, "m", {"X": np.ones((1, n), np.int32)}) for n in lengths]
    assert [answer.result(30)["Y"].item() for answer in answers] == padded_to
