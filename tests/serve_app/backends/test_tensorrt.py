"""The choice of a profile needs no GPU. The tests that build a plan skip without one."""

import numpy as np
import pytest
from onnx import TensorProto as T
from onnx.helper import make_node

from serve_app.backends.tensorrt import profiles
from serve_app.backends.tensorrt.profiles import Range
from serve_app.core.errors import LoadError
from tests.serve_app.backends.configs import WAIT, context
from tests.serve_app.backends.formats import build_plan
from tests.support.client import background

SHORT, LONG = [(1, 1), (4, 4), (4, 8)], [(1, 4), (1, 16), (1, 32)]
BOTH = 'instance_group { profile: ["0", "1"] }'
PROFILES = {0: {"X": Range(*SHORT)}, 1: {"X": Range(*LONG)}}


@pytest.mark.parametrize(("shape", "index"), [((1, 2), 0), ((4, 8), 0), ((1, 8), 0), ((1, 9), 1)])
def test_the_nearest_profile_that_fits_is_chosen(shape, index):
    assert profiles.choose(PROFILES, {"X": np.empty(shape)}) == index


def test_what_no_profile_takes_is_told_the_ranges():
    with pytest.raises(profiles.OutOfRange, match=r"\[2, 9\], but profile 1 takes \[1, 4\] to"):
        profiles.choose(PROFILES, {"X": np.empty((2, 9))})
    with pytest.raises(profiles.OutOfRange, match=r"has values \[5\]"):
        profiles.choose({0: {"S": Range([1], [2], [4], of_values=True)}}, {"S": np.int32([5])})


def test_the_profiles_of_a_config():
    assert profiles.wanted_profiles(context("instance_group {}").config, 2) == [0]
    assert profiles.wanted_profiles(context(BOTH).config, 2) == [0, 1]
    assert profiles.largest_batch(PROFILES) == 4
    with pytest.raises(LoadError, match="no profile 1"):
        profiles.wanted_profiles(context(BOTH).config, 1)


def plan(repo, config, *ranges, op="Neg", shape=("n", "m"), gives=None):
    spec = (T.FLOAT, list(shape))
    folder = repo.onnx("m", [make_node(op, ["X"], ["Y"])], {"X": spec}, {"Y": gives or spec})
    repo.add(
        "m", config, {"1/model.plan": build_plan((folder / "1/model.onnx").read_bytes(), *ranges)}
    )


@pytest.mark.gpu
def test_a_batch_that_fits_no_profile_is_split(repo, serve):
    plan(repo, "max_batch_size: 4" + BOTH + WAIT, SHORT, LONG)
    client = serve(kind="GPU")
    xs = [np.full((rows, 20), n, np.float32) for n, rows in enumerate((1, 2, 1))]
    first, large, last = (background(client.infer, "m", {"X": x}) for x in xs)
    assert np.array_equal(first.result()["Y"], -xs[0]) and np.array_equal(
        last.result()["Y"], -xs[2]
    )
    assert "but profile 1 takes" in str(large.exception())


@pytest.mark.gpu
def test_a_fixed_first_dimension_is_the_batch(repo, serve):
    plan(repo, None, shape=(1, 2))
    client = serve(kind="GPU")
    config = client.call("/v2/models/m/config")[1]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (1, [2])
    assert client.infer("m", {"X": np.float32([[1, 2]])})["Y"].tolist() == [[-1, -2]]


@pytest.mark.gpu
def test_an_output_whose_shape_depends_on_the_data(repo, serve):
    plan(repo, None, op="NonZero", shape=[4], gives=(T.INT64, [1, "k"]))
    client = serve(kind="GPU")
    for x in ([0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]):
        assert client.infer("m", {"X": np.float32(x)})["Y"].tolist() == [np.flatnonzero(x).tolist()]


@pytest.mark.gpu
def test_a_batch_larger_than_the_engine_allows(repo, serve):
    plan(repo, "max_batch_size: 5", SHORT)
    with pytest.raises(LoadError, match="the engine allows 4"):
        serve(kind="GPU")
