import hashlib

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        hashlib.pbkdf2_hmac("sha256", b"", b"", 15_000)  # About 10 ms, without the GIL.
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        return [pb.InferenceResponse([pb.Tensor("Y", x)])]
