from types import SimpleNamespace

import numpy as np
import pytest

from serve_app.core.errors import RequestError
from serve_app.protocol.classification import classify


def top(array, count, max_batch_size=0):
    signature = SimpleNamespace(max_batch_size=max_batch_size)
    model = SimpleNamespace(signature=signature, labels={"Y": ["a", "", "c"]})
    return classify(model, "Y", array, count).tolist()


def test_floats_have_six_decimals_and_nan_comes_last():
    got = top(np.float32([[np.nan, 0.25], [0.5, -1]]), 4)
    assert got == [b"0.500000:2:c", b"0.250000:1", b"-1.000000:3", b"nan:0:a"]


def test_each_row_of_a_batch_is_classified_and_ties_keep_their_order():
    got = top(np.int8([[-128, 5, 5], [0, -1, 127]]), 2, max_batch_size=2)
    assert got == [[b"5:1", b"5:2:c"], [b"127:2:c", b"0:0:a"]]


def test_unsigned_values_sort_downwards():
    assert top(np.uint64([0, 2**64 - 1]), 1) == [b"18446744073709551615:1"]


def test_text_cannot_be_classified():
    with pytest.raises(RequestError, match="'Y' is BYTES"):
        top(np.array([b"a"], object), 1)
