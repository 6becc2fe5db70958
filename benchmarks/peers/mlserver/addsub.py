from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class AddSub(MLModel):
    async def predict(self, payload):
        a, b = map(NumpyCodec.decode_input, payload.inputs)
        outputs = [NumpyCodec.encode_output("SUM", a + b), NumpyCodec.encode_output("DIFF", a - b)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
