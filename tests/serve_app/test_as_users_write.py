"""Repositories, files and requests as users have them, and what they are told of mistakes."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from serve_app.config.serve_options import ServeOptions
from serve_app.config.strict import parse_yaml
from serve_app.core.errors import LoadError
from tests.support.client import Client, given
from tests.support.repository import PREAMBLE, io, tensor
from tests.support.telemetry import scrape

X = {"X": np.int32([1])}
ONE = given("X", "INT32", [1], [1])


@pytest.mark.parametrize("name", ["lost+found", "__MACOSX", "$RECYCLE.BIN", "@eaDir"])
def test_folders_that_are_no_models(repo, serve, name):
    repo.constant("m", 1)
    repo.add(name, None, {"m/1/._model.py": "\0"})
    assert [row["name"] for row in serve().call("/v2/repository/index", b"")[1]] == ["m"]


def test_an_uploaded_path_may_start_with_a_slash(repo, serve):
    code = (
        PREAMBLE + "class TritonPythonModel:\n def execute(self, rs): return [reply(Y=get(rs[0]))]"
    )
    repo.constant("like", 1)
    client = serve(model_control_mode="explicit", load_model="like")
    config = json.dumps(client.call("/v2/models/like/config")[1] | {"name": "m"})
    client.load("m", config=config, files={"file:/1/model.py": code.encode()})
    assert client.infer("m", X)["Y"] == 1
    for names in (["file:/../m.py"], ["file:/1/model.py", "file:1/model.py"]):
        with pytest.raises(InferenceServerException, match=r"inside the model's folder|twice"):
            client.load("m", config=config, files=dict.fromkeys(names, b""))


@pytest.mark.parametrize("labels", [{"int64s": [7, 3, 5]}, {"strings": ["b", "a", "c"]}])
def test_a_zipmap_is_served_as_a_tensor_in_the_order_of_its_classes(repo, serve, labels):
    ((kind, values),) = labels.items()
    nodes = [
        helper.make_node("Softmax", ["X"], ["scores"]),
        helper.make_node(
            "ZipMap",
            ["scores"],
            ["probabilities"],
            domain="ai.onnx.ml",
            **{f"classlabels_{kind}": values},
        ),
    ]
    key = TensorProto.INT64 if kind == "int64s" else TensorProto.STRING
    one = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    gives = helper.make_value_info("probabilities", helper.make_sequence_type_proto(one))
    takes = helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, 3])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "m", [takes], [gives])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    repo.add("m", None, {"1/model.onnx": model.SerializeToString()})
    client, shares = serve(), np.float32([[0.5, 0.2, 0.3], [0.1, 0.8, 0.1]])
    assert client.call("/v2/models/m")[1]["outputs"][0]["shape"] == [-1, 3]
    np.testing.assert_allclose(
        client.infer("m", {"X": np.log(shares)})["probabilities"], shares, 1e-5
    )


@pytest.mark.parametrize(
    "text",
    [
        "num_replicas: 2\t\n",
        "num_replicas: 2\t# two\n",
        "\t\nnum_replicas: 2\n \t \r\n",
        "\t# note\nnum_replicas:\t2\t",
        "ray_actor_options:\t\n  num_cpus: 0\t\n\t\nnum_replicas: 2",
        "{num_replicas: 2,\t\n\tpool_python: false}",
    ],
)
def test_a_tab_that_does_not_indent(text):
    assert parse_yaml(ServeOptions, text, "serve.yaml").num_replicas == 2


def test_a_tab_that_indents_is_named():
    with pytest.raises(LoadError, match=r"serve\.yaml:2: a tab cannot indent"):
        parse_yaml(ServeOptions, "ray_actor_options:\n\tnum_cpus: 1", "serve.yaml")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_labels_in_another_encoding_are_refused(repo, serve, encoding):
    config = tensor("input", "X") + tensor("output", "Y", more='label_filename: "l.txt"')
    repo.each("m", config, files={"l.txt": "cat\n".encode(encoding)})
    with pytest.raises(LoadError, match=r"l\.txt: it is not UTF-8 text"):
        serve()


@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ({"inputs": [ONE], "Outputs": [{"name": "Y"}]}, "outputs"),
        ({"Inputs": [ONE]}, "inputs"),
        ({"inputs": [ONE | {"Parameters": {}}]}, "parameters"),
        (
            {"inputs": [ONE], "outputs": [{"name": "Y", "parameters": {"Classification": 1}}]},
            "classification",
        ),
        ({"inputs": [ONE], "parameters": {"Binary_Data_Output": True}}, "binary_data_output"),
    ],
)
def test_a_key_in_the_wrong_case(repo, serve, body, meant, padding):
    repo.each("m", io())
    status, answer = serve().call("/v2/models/m/infer", json.dumps(body) + " " * padding)
    assert status == 400 and f"did you mean {meant!r}" in answer["error"]


def test_other_unknown_keys_are_ignored_as_in_triton(repo, serve):
    repo.each("m", io("FP32"))
    nan = given("X", "FP32", [1], [float("nan")], note=[1])
    status, answer = serve().post("m", nan, note={}, model_name="m", parameters={"Timeout": "x"})
    assert status == 200 and np.isnan(answer["outputs"][0]["data"])


@pytest.mark.parametrize(
    ("config", "value", "shape"),
    [
        (io(dims=[2, 3]), [[1, 2, 3], [4, 5, 6]], [2, 3]),
        (io(dims=[-1, -1]), [[1, 2, 3], [4, 5, 6]], [2, 3]),
        (io(dims=[6]), [[1, 2, 3], [4, 5, 6]], [6]),
        ("max_batch_size: 4" + io(dims=[-1]), [[1, 2, 3], [4, 5, 6]], [2, 3]),
        ("max_batch_size: 4" + io(dims=[-1, -1]), [[1, 2, 3], [4, 5, 6]], [1, 2, 3]),
        (io(dims=[-1, -1]), [[1] * 300_000] * 2, [2, 300_000]),
        (io(dims=[-1, -1]), [[1, 2]] * 300_000, [300_000, 2]),
        (io(dims=[-1, -1]), [[1, 2], [3], [4, 5, 6]], "the same length"),
        (io(dims=[2, 3]), [[1, 2], [3, 4], [5, 6]], "has shape [3, 2], but"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_generate_takes_nested_lists(repo, serve, config, value, shape):
    repo.each("m", config, "reply(Y=np.int32([*get(r).shape, 0]))")
    answer = serve().call("/v2/models/m/generate", {"X": value})[1]
    assert shape in answer["error"] if isinstance(shape, str) else answer["Y"] == [*shape, 0]


@pytest.mark.parametrize("value", [[1], 1])
def test_generate_names_the_input_that_was_meant(repo, serve, value):
    repo.each("m", io())
    status, answer = serve().call("/v2/models/m/generate", {"x": value})
    assert status == 400 and "'X'" in answer["error"]


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ("max_batchsize: 4", "max_batch_size"),
        ("instance_group { Count: 1 }", "count"),
        ("instance_group { kind: GPU }", "KIND_GPU"),
        ("input { data_type: TYPE_FLOAT32 }", "TYPE_FP32"),
    ],
)
def test_a_misspelt_name_in_a_config(repo, serve, config, meant):
    repo.each("m", config)
    with pytest.raises(LoadError, match=f"did you mean '{meant}'"):
        serve()


def test_health_has_the_specifications_body_for_a_client_that_accepts_one(repo, serve):
    repo.constant("m", 1)
    client = serve()
    bodies = {"health/live": {"live": True}, "health/ready": {"ready": True}}
    for path, body in (bodies | {"models/m/ready": {"name": "m", "ready": True}}).items():
        assert client.call(f"/v2/{path}", headers={"Accept": "*/*"}) == (200, body)
        assert client.call(f"/v2/{path}") == (200, None)
    with client.triton("http") as triton:
        assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("m")


@pytest.mark.parametrize("loaded", [[], ["m"]])
def test_a_config_that_gives_only_a_change_is_refused(repo, serve, loaded):
    repo.constant("m", 1)
    client = serve(model_control_mode="explicit", load_model=loaded)
    with pytest.raises(InferenceServerException, match=r"replaces the whole config\.pbtxt"):
        client.load("m", config='{"version_policy": {"all": {}}}')
    assert not loaded or client.infer("m", X)["Y"] == 1


def test_a_failed_load_is_not_an_unknown_model(repo, serve):
    repo.python("m", io(), "1 / 0")
    client = serve(model_control_mode="explicit")
    with pytest.raises(InferenceServerException):
        client.load("m")
    assert "failed to load" in client.post("m", ONE)[1]["error"] and client.is_ready()
    assert scrape(client)("manta_model_load_failed", model="m") == 1
    client.unload("m")
    assert "is unknown" in client.post("m", ONE)[1]["error"]


@pytest.mark.parametrize("broken", [{"1/model.py": "1 / 0"}, {"config.pbtxt": "ZeroDivisionError"}])
def test_a_failed_reload_shows_until_a_load_succeeds(repo, serve, broken):
    repo.constant("m", 1)
    client = serve(model_control_mode="explicit", load_model="m")
    page = lambda: Client(client.metrics_port, None).call("/status.json")[1]["models"]  # noqa: E731
    repo.add("m", None, broken)
    with pytest.raises(InferenceServerException):
        client.load("m")
    (row,), (card,) = client.index("m"), page()
    assert row.startswith("1 READY its last reload failed") and "ZeroDivisionError" in row
    assert card["state"] == "ready" and "ZeroDivisionError" in card["warning"]
    assert scrape(client)("manta_model_load_failed", model="m") == 1
    repo.constant("m", 2)
    client.load("m")
    assert client.index("m") == ["1 READY"] and "warning" not in page()[0]
    assert not scrape(client)("manta_model_load_failed")
