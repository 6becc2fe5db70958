import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            a = pb.get_input_tensor_by_name(request, "A").as_numpy()
            b = pb.get_input_tensor_by_name(request, "B").as_numpy()
            responses.append(
                pb.InferenceResponse([pb.Tensor("SUM", a + b), pb.Tensor("DIFF", a - b)])
            )
        return responses
