"""A model whose weights can be edited so that neither size, mtime nor a sample shows it."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = np.float32([1.25, 2.25, 3.25])
EDITED = np.float32([7.5, 8.5, 9.5])
X = {"x": np.float32([[1, 1, 1]])}


def save(file, megabytes=0, **external_data):
    """y is x times three weights that lie among many zeros. Gives the file."""
    table = np.zeros(max(1024, megabytes * 2**18), np.float32)
    start = len(table) // 10
    table[start : start + 3] = WEIGHTS
    places = np.arange(start, start + 3)
    graph = helper.make_graph(
        [
            # The places depend on x, so that the runtime cannot fold the table away.
            helper.make_node("Sub", ["x", "x"], ["zero"]),
            helper.make_node("Cast", ["zero"], ["offset"], to=TensorProto.INT64),
            helper.make_node("Add", ["offset", "places"], ["at"]),
            helper.make_node("Gather", ["table", "at"], ["weights"]),
            helper.make_node("Mul", ["x", "weights"], ["y"]),
        ],
        "edited",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3])] for name in "xy"),
        [numpy_helper.from_array(table, "table"), numpy_helper.from_array(places, "places")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file, save_as_external_data=bool(external_data), **external_data)
    return file


def edit(file, old=WEIGHTS, new=EDITED):
    """Change the three weights in place, and put the mtime back."""
    before, place = file.stat(), file.read_bytes().index(old.tobytes())
    with file.open("r+b") as opened:
        opened.seek(place)
        opened.write(new.tobytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def librarys(file):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return session.run(None, X)[0].tolist()


def served(client, name):
    return client.infer(name, X)["y"].tolist()
