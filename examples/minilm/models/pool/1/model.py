import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [self.pool(request) for request in requests]

    def pool(self, request):
        """The mean of each text's tokens, scaled to length 1."""
        tokens = pb.get_input_tensor_by_name(request, "tokens").as_numpy()
        mask = pb.get_input_tensor_by_name(request, "mask").as_numpy()
        total = tokens.sum(axis=1, where=mask[..., None] > 0)
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb.InferenceResponse([pb.Tensor("embedding", embedding)])
