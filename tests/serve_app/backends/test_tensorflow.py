import ml_dtypes
import numpy as np
import pytest

from serve_app.core.errors import LoadError
from tests.serve_app.backends.configs import HAS_GPU, accelerator, context, parameters
from tests.serve_app.backends.formats import write_graph_def
from tests.support.repository import io, tensor


@pytest.fixture
def tf():
    """Not at the top, where every run of any test would pay for the import."""
    return pytest.importorskip("tensorflow").compat.v1


@pytest.fixture
def save(tf, repo):
    """Saves a SavedModel with a signature for each function of X."""

    def saved(config=None, dtype="int32", shape=(None, 2), tag="serve", **signatures):
        builder = tf.saved_model.Builder(str(repo.add("m", config) / "1/model.savedmodel"))
        with tf.Graph().as_default(), tf.Session() as session:
            x = tf.placeholder(dtype, shape)
            definitions = {
                name: tf.saved_model.predict_signature_def({"X": x}, {"Y": function(x)})
                for name, function in (signatures or {"serving_default": tf.identity}).items()
            }
            builder.add_meta_graph_and_variables(session, [tag], definitions)
        builder.save()

    return saved


@pytest.mark.parametrize(
    ("shape", "config", "max_batch_size", "dims", "sent"),
    [
        ([None, 2], None, 4, [2], (3, 2)),
        ([None], None, 4, [1], (3, 1)),
        ([], None, 0, [1], (1,)),
        ([3, 2], None, 0, [3, 2], (3, 2)),
        ([None, None], 'input { name: "X" dims: 2 }', 4, [2], (3, 2)),
        ([None, 2], 'max_batch_size: 9 input { name: "X" } output { name: "Y" }', 9, [2], (9, 2)),
        ([None, 2], tensor("input", "X", dims=[-1, 2]), 0, [-1, 2], (9, 2)),
        (None, io(dims=[2]), 0, [2], (2,)),
    ],
)
def test_auto_completion(save, serve, shape, config, max_batch_size, dims, sent):
    save(config, shape=shape)
    client = serve()
    got = client.call("/v2/models/m/config")[1]
    assert (got["max_batch_size"], got["input"][0]["dims"]) == (max_batch_size, dims)
    assert ("dynamic_batching" in got) == bool(max_batch_size)
    x = np.random.default_rng(0).integers(0, 9, sent, np.int32)
    assert np.array_equal(client.infer("m", {"X": x})["Y"], x)


@pytest.mark.parametrize(
    ("dtype", "shape", "x"),
    [
        ("string", [None, 2], np.array([[b"\xff\0", b""]], object)),
        ("string", [], np.array([b"a\0"], object)),
        ("bfloat16", [None, 2], np.array([[0.5, -3e38]], ml_dtypes.bfloat16)),
        ("bool", [None, 2], np.array([[True, False]])),
    ],
)
def test_datatypes(save, serve, dtype, shape, x):
    save(dtype=dtype, shape=shape)
    got = serve().infer("m", {"X": x})["Y"]
    assert (got.dtype, got.tolist()) == (x.dtype, x.tolist())


def test_a_tag_and_a_signature_are_chosen(tf, repo, save, serve):
    save(tag="mine", same=tf.identity, minus=tf.negative)
    with pytest.raises(LoadError, match="'serve'"):
        serve()
    repo.add("m", parameters(TF_GRAPH_TAG="mine"))
    with pytest.raises(LoadError, match=r"TF_SIGNATURE_DEF to one of \['minus', 'same'\]"):
        serve()
    repo.add("m", parameters(TF_GRAPH_TAG="mine", TF_SIGNATURE_DEF="minus"))
    assert serve().infer("m", {"X": np.int32([[1, 2]])})["Y"].tolist() == [[-1, -2]]


@pytest.mark.parametrize(
    ("shape", "config", "says"),
    [
        ([None, 2], io("FP32", [2]), "pbtxt:1: input 'X' is FP32, but INT32"),
        ([None, 2], io(dims=[3]), r"has shape \[-1, 3\]"),
        ([3, 2], "max_batch_size: 3", "cannot batch"),
        (None, None, "must give its dims"),
    ],
)
def test_a_config_that_contradicts_the_model(save, serve, shape, config, says):
    save(config, shape=shape)
    with pytest.raises(LoadError, match=says):
        serve()


def test_a_failed_operation_is_told_without_the_servers_stack(tf, save, serve):
    save(serving_default=lambda x: tf.gather([5, 6], x))
    client = serve()
    with pytest.raises(Exception, match="is not in") as raised:
        client.infer("m", {"X": np.int32([[0, 7]])})
    assert ".py" not in str(raised.value)
    assert client.infer("m", {"X": np.int32([[1, 0]])})["Y"].tolist() == [[6, 5]]


def test_a_graph_with_variables_that_was_frozen_for_one_row(tf, repo, serve):
    with tf.Graph().as_default() as graph:
        tf.add(tf.placeholder("int32", [1, 1], "X"), tf.Variable(5), "Y")
        tf.global_variables_initializer()
    files = {"1/model.graphdef": graph.as_graph_def(add_shapes=True).SerializeToString()}
    config = "max_batch_size: 4" + io() + parameters(TF_INIT_OPS_FILE="ops.json")
    repo.add("m", config, files | {"ops.json": '{"init_ops": ["absent"]}'})
    with pytest.raises(LoadError, match=r"pbtxt:3: cannot run the init_ops.*absent"):
        serve()
    repo.add("m", None, {"1/ops.json": '{"init_ops": ["init"]}'})
    assert serve().infer("m", {"X": np.int32([[1], [2]])})["Y"].tolist() == [[6], [7]]
    repo.add("m", io() + tensor("output", "Z"))
    with pytest.raises(LoadError, match="pbtxt:3: output 'Z' is not in the graph"):
        serve()


def test_a_graph_in_the_repository_of_amds_server(repo, serve):
    file, x = repo.path / "m/1/saved_model.pb", np.float32([1, -2, 3])
    file.parent.mkdir(parents=True)
    run = write_graph_def(file)
    side = '[[{}]]\nname = "{}"\ndatatype = "FP32"\nshape = [{}]\n'
    text = 'name = "m"\nplatform = "tensorflow_graphdef"\n'
    text += side.format("inputs", "X", 3) + side.format("outputs", "Y", 2)
    repo.add("m", None, {"config.toml": text})
    np.testing.assert_allclose(serve().infer("m", {"X": x})["Y"], run(x[None])[0][0], strict=True)


def test_session_options(tf):
    from serve_app.backends.tensorflow.session import session_options

    parts = (
        parameters(TF_NUM_INTRA_THREADS=2, TF_NUM_INTER_THREADS=3, TF_USE_PER_SESSION_THREADS="On"),
        "optimization { graph { level: 1 } }",
        accelerator("auto_mixed_precision"),
    )
    got = session_options(context(*parts, kind="GPU", settings={"gpu-memory-fraction": "0.5"}))
    assert (got.intra_op_parallelism_threads, got.inter_op_parallelism_threads) == (2, 3)
    assert got.use_per_session_threads and got.gpu_options.per_process_gpu_memory_fraction == 0.5
    assert got.graph_options.optimizer_options.global_jit_level == tf.OptimizerOptions.ON_1
    assert got.graph_options.rewrite_options.auto_mixed_precision
    got = session_options(context(*parts))
    assert got.device_count == {"GPU": 0}
    assert not got.graph_options.rewrite_options.auto_mixed_precision


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_a_gpu_model_never_falls_back(save, serve):
    save()
    with pytest.raises(LoadError, match="--force-cpu"):
        serve(kind="GPU")


@pytest.mark.gpu
def test_on_a_gpu(tf, save, serve):
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a GPU")
    save(accelerator("auto_mixed_precision"), "float32", serving_default=tf.negative)
    assert serve(kind="GPU").infer("m", {"X": np.float32([[1, 2]])})["Y"].tolist() == [[-1, -2]]
