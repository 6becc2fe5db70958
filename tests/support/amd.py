"""Model folders as AMD Inference Server has them."""

from onnx import TensorProto, helper

TOML = """\
name = "double"  # It is the folder's.
platform = "onnx_onnxv1"

[[inputs]]
name = "x"
datatype = "FP32"
shape = [2, 3]

[[outputs]]
name = "y"
datatype = "Fp32"
shape = [2, 3]
"""


def add_double(repo, files=None, shape=("N", 2, 3), at="1/any name.onnx"):
    """y is twice x."""
    tensor, nodes = (TensorProto.FLOAT, shape), [helper.make_node("Add", ["x", "x"], ["y"])]
    model = repo.onnx("double", nodes, {"x": tensor}, {"y": tensor}) / "1/model.onnx"
    data = model.read_bytes()
    model.unlink()
    model.parent.rmdir()
    return repo.add("double", None, {at: data} | (files or {"config.toml": TOML}))
