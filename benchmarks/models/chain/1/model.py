import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [self.through_the_chain(request) for request in requests]

    def through_the_chain(self, request):
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        for model in ("identity", "identity2", "identity3"):
            response = pb.InferenceRequest(
                model_name=model, inputs=[pb.Tensor("X", x)], requested_output_names=["Y"]
            ).exec()
            if response.has_error():
                raise pb.TritonModelException(response.error().message())
            x = pb.get_output_tensor_by_name(response, "Y").as_numpy()
        return pb.InferenceResponse([pb.Tensor("Y", x)])
