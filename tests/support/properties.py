"""Property tests that do the same on every run, and the tensors that they draw."""

import math

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from serve_app.core.tensors import BYTES, DTYPES, strings, to_buffer


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


@st.composite
def arrays(draw, text=False):
    """Of rank 2, with any datatype and any bits. With `text`, strings are UTF-8."""
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    shape = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    count = math.prod(shape)
    if dtype is BYTES:
        item = st.text(max_size=5).map(str.encode) if text else st.binary(max_size=5)
        array = strings([draw(item) for _ in range(count)], shape)
    else:
        size = count * dtype.itemsize
        data = draw(st.binary(min_size=size, max_size=size))
        data = bytes(byte & 1 for byte in data) if dtype.kind == "b" else data
        array = np.ndarray(shape, dtype, data)
    # Larger tensors take other paths, and so do those that are not contiguous.
    return np.tile(array, draw(st.sampled_from([1, 1, 1, 100, 700]))).T


def exactly(tensors):
    """Equal for tensors that are the same to the bit."""
    return {name: (t.dtype, t.shape, bytes(to_buffer(t))) for name, t in tensors.items()}


def by_value(tensors):
    """The same, but any NaN is as good as another."""
    return {name: (t.dtype, t.shape, repr(t.tolist())) for name, t in tensors.items()}


@st.composite
def damaged(draw, samples):
    """One of the samples, with a few stretches replaced by other bytes or by parts of itself."""
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 3))):
        start, source = draw(st.integers(0, len(data))), draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=2) | st.just(data[source : source + 6]))
        data = data[:start] + new + data[start + draw(st.integers(0, 4)) :]
    return data
