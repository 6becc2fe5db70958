"""The classification extension: an output's highest values as "value:index:label" strings."""

import numpy as np

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.core.tensors import DATATYPES, Array, strings
from serve_app.routing.served_model import ServedModel


def classify(model: ServedModel, name: str, array: Array, count: int) -> Array:
    if array.dtype.kind in "bO":
        raise RequestError(f"output {name!r} is {DATATYPES[array.dtype]} and cannot be classified")
    batch = array.shape[:1] if model.signature.max_batch_size else ()
    if not array.size:
        return strings([], (*batch, 0))
    if array.size > offload.MANY_VALUES:
        offload.leave_loop()
    rows = array.reshape(*(batch or (1,)), -1)
    whole = rows.dtype.kind in "iu"
    rows = rows if whole else rows.astype(np.float64)
    # Highest first, with ties in index order and NaN last. Inverting an integer cannot overflow.
    best = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    labels = model.labels.get(name, [])
    results = []
    for row, indices in zip(rows, best, strict=True):
        for chunk in offload.chunks(indices):
            for value, index in zip(row[chunk].tolist(), chunk.tolist(), strict=True):
                text = f"{value}:{index}" if whole else f"{value:f}:{index}"
                label = labels[index] if index < len(labels) else ""
                results.append((f"{text}:{label}" if label else text).encode())
    return strings(results, (*batch, best.shape[1]))
