import numpy as np
import triton_python_backend_utils as pb
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(f"{pb.get_model_dir()}/tokenizer.json")
        self.tokenizer.enable_truncation(256)  # As sentence-transformers does for this model.
        self.tokenizer.enable_padding()  # To the longest text of the request.

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb.get_input_tensor_by_name(request, "text").as_numpy().ravel()
        rows = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts])
        return pb.InferenceResponse(
            [
                pb.Tensor("input_ids", np.int64([row.ids for row in rows])),
                pb.Tensor("attention_mask", np.int64([row.attention_mask for row in rows])),
                pb.Tensor("token_type_ids", np.int64([row.type_ids for row in rows])),
            ]
        )
