"""Train the handwritten-digit classifier that `make run` serves, and save it as ONNX.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0): 8 by 8 images, with pixels from 0 to 16.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

TARGET = Path(__file__).parent / "models/digits/1/model.onnx"


def split():
    """Training images, held-out images, and the digits of each."""
    return train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)


def to_onnx(network: MLPClassifier) -> onnx.ModelProto:
    (w1, w2), (b1, b2) = network.coefs_, network.intercepts_
    weights = {"w1": w1 / 16, "b1": b1, "w2": w2, "b2": b2}  # The model takes unscaled pixels.
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["pixels", "w1", "b1"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w2", "b2"], ["scores"]),
            helper.make_node("Softmax", ["scores"], ["probabilities"]),
        ],
        "digits",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 64])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    images, held_out, digits, held_out_digits = split()
    network = MLPClassifier((64,), max_iter=1000, random_state=0).fit(images / 16, digits)
    onnx.save(to_onnx(network), TARGET)
    print(f"{network.score(held_out / 16, held_out_digits):.1%} right on held-out images")
