"""For a Triton that has only its Python backend: it pads a batch, and calls ONNX Runtime once."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        weights = str(Path(__file__).with_name("model.onnx"))
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(weights, options, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        feed = {}
        for name in ("input_ids", "attention_mask", "token_type_ids"):
            rows = [pb.get_input_tensor_by_name(each, name).as_numpy()[0] for each in requests]
            feed[name] = np.zeros((len(rows), max(map(len, rows))), np.int64)
            for padded, row in zip(feed[name], rows, strict=True):
                padded[: len(row)] = row
        (states,) = self.session.run(None, feed)
        return [
            pb.InferenceResponse([pb.Tensor("last_hidden_state", state[None, : len(row)])])
            for state, row in zip(states, rows, strict=True)
        ]
