import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from serve_app.core.errors import LoadError
from tests.support.client import background, given
from tests.support.openvino import encoded, files, needs_openvino, save, save_onnx
from tests.support.repository import ROOT, io, tensor

pytestmark = needs_openvino
WAIT = "dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"


def add(repo, config=None, **model):
    save(repo.add("m", config) / "1/model.xml", **model)


def parameters(**values):
    entry = "parameters {{ key: '{}' value {{ string_value: '{}' }} }}\n"
    return "".join(entry.format(*pair) for pair in values.items())


@pytest.mark.parametrize(
    ("shape", "layout", "max_batch_size", "dims", "sent"),
    [
        ([1, 2], "NC", 4, [2], (3, 2)),
        ([-1], "N", 4, [1], (3, 1)),
        ([-1, 2], "", 0, [-1, 2], (9, 2)),
        ([-1, 2], "", 0, [-1, 2], (0, 2)),
        ([], "", 0, [1], (1,)),
    ],
)
def test_a_model_needs_no_config(repo, serve, shape, layout, max_batch_size, dims, sent):
    add(repo, shape=shape, layout=layout)
    client = serve()
    config = client.call("/v2/models/m/config")[1]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (max_batch_size, dims)
    assert ("dynamic_batching" in config) == bool(max_batch_size)
    x = np.random.default_rng(0).integers(9, size=sent).astype(np.float32)
    assert np.array_equal(client.infer("m", {"X": x})["Y"], -x)


@pytest.mark.parametrize("padding", ["NO", "yes"])
def test_batching_changes_no_answer(repo, serve, padding):
    batching = WAIT.replace("{", "{ preferred_batch_size: 3")
    add(
        repo,
        "max_batch_size: 4" + io("FP32", [2]) + batching + parameters(ENABLE_BATCH_PADDING=padding),
    )
    client, xs = serve(), [np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]])]
    answers = [background(client.infer, "m", {"X": x}) for x in xs]
    assert [answer.result()["Y"].tolist() for answer in answers] == [(-x).tolist() for x in xs]


def test_instances_do_not_mix_their_answers(repo, serve):
    add(repo, "instance_group { count: 3 }" + parameters(NUM_STREAMS=2))
    client, xs = serve(), [np.float32([[n, n]]) for n in range(30)]
    answers = [background(client.infer, "m", {"X": x}) for x in xs]
    assert [answer.result()["Y"][0, 0] for answer in answers] == [-n for n in range(30)]


def test_the_config_may_change_shapes_and_datatypes(repo, serve):
    tuning = parameters(PERFORMANCE_HINT="latency", INFERENCE_NUM_THREADS=1, NUM_STREAMS="auto")
    tuning += parameters(COMPILATION_NUM_THREADS=1, TARGET_DEVICE="cpu")
    add(repo, io("UINT8", [-1, 3], "INT32") + parameters(RESHAPE_IO_LAYERS="yes") + tuning)
    y = serve().infer("m", {"X": np.uint8([[1, 2, 3]] * 2)})["Y"]
    assert (y.dtype, y.tolist()) == (np.int32, [[-1, -2, -3]] * 2)


@pytest.mark.parametrize(
    ("kind", "x"),
    [
        ("bf16", np.array([[1.5, -2]], ml_dtypes.bfloat16)),
        ("f16", np.float16([[1.5, -2]])),
        ("i64", np.int64([[7, -2]])),
        ("boolean", np.array([[True, False]])),
        ("string", np.array([["é".encode(), b"\xff a"]], object)),
    ],
)
def test_datatypes(repo, serve, kind, x):
    add(repo, kind=kind, build=lambda ops, x: ops.reshape(x, [2, 1], False))
    y = serve().infer("m", {"X": x})["Y"]
    assert (y.dtype, y.tolist()) == (x.dtype, x.T.tolist())


def test_another_format(repo, serve):
    config = 'backend: "openvino" default_model_filename: "model.onnx"'
    save_onnx(repo.add("m", config) / "1/model.onnx")
    assert serve().infer("m", {"X": np.float32([[1, 2]])})["Y"].tolist() == [[-1, -2]]


def test_images_can_be_asked_for(repo, serve):
    add(repo, parameters(DECODE_IMAGES="YES"), shape=[1, 1, 1, 3])
    assert serve().infer("m", files(encoded([[[1, 2, 3]]])))["Y"].ravel().tolist() == [-3, -2, -1]


def test_a_size_that_only_the_config_allows_is_the_clients_fault(repo, serve):
    add(repo, io("FP32", [-1, -1]))
    status, body = serve().post("m", given("X", "FP32", [1, 1], [1]))
    assert status == 400 and "but the model takes [1,2]" in body["error"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (io("FP32", [1, 3]), r"pbtxt:1: input 'X' has shape \[1, 3\], but \[1,2\] in the model"),
        (io("BYTES", [1, 2]), "is BYTES, but f32 in the model"),
        (tensor("output", "Z", "FP32"), r"names output 'Z', but the model has \['Y'\]"),
        (parameters(PERFORMANCE_HINT="fast"), "PERFORMANCE_HINT must be one of LATENCY"),
        (parameters(NUM_STREAMS="many"), "NUM_STREAMS must be a whole number"),
        (parameters(TARGET_DEVICE="TPU"), "cannot compile the model for TPU"),
        (parameters(PLUGIN_CONFIG='{"SPEED": 11}'), "cannot compile.*SPEED"),
        (parameters(PLUGIN_CONFIG="{"), "parameter PLUGIN_CONFIG: Invalid JSON"),
        (parameters(CPU_EXTENSION_PATH="absent.so"), "cannot load CPU_EXTENSION_PATH"),
        ("max_batch_size: 2 " + parameters(DECODE_IMAGES="YES"), "needs max_batch_size 0"),
    ],
)
def test_a_wrong_config_says_why(repo, serve, config, cause):
    add(repo, config)
    with pytest.raises(LoadError, match=cause):
        serve()


def test_a_model_that_cannot_batch_says_so(repo, serve):
    total = lambda ops, x: ops.reduce_sum(x, [0], keep_dims=True)  # noqa: E731
    add(repo, "max_batch_size: 4", build=total)
    with pytest.raises(LoadError, match="max_batch_size must be 0"):
        serve()


def test_a_broken_file_says_why(repo, serve):
    repo.add("m", files={"1/model.xml": "<net"})
    with pytest.raises(LoadError, match=r"OpenVINO cannot read .*model\.xml"):
        serve()


def test_telemetry_is_never_imported():
    code = (
        "import sys, serve_app.backends; assert 'openvino' not in sys.modules;"
        "import serve_app.backends.openvino.backend;"
        "assert not [name for name in sys.modules if name.startswith('openvino_telemetry')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
