"""Decoding on the model's own threads, so that it holds up no event loop."""

from collections.abc import Sequence

from serve_app.backends.base import Backend
from serve_app.backends.images.decoding import decode
from serve_app.config.image_inputs import PARAMETER, HasInputBounds, InputBounds, image_inputs
from serve_app.config.model_config import ConfigError
from serve_app.config.signature import Signature
from serve_app.core.errors import RequestError
from serve_app.core.messages import Response, failure
from serve_app.core.tensors import read
from serve_app.scheduling.job import Job, OpenStream


class ImageExecutor:
    def __init__(self, backend: Backend) -> None:
        config = backend.context.config
        if config.max_batch_size:  # The queue would need the sizes of images not yet decoded.
            raise ConfigError(f"parameter {PARAMETER} needs max_batch_size 0", f'"{PARAMETER}"')
        specs = Signature(config).inputs
        known = backend.input_bounds if isinstance(backend, HasInputBounds) else {}
        self._backend = backend
        self._inputs = {
            name: (known.get(name) or InputBounds.of(specs[name].dims), specs[name].dtype)
            for name in image_inputs(config)
        }

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        (job,) = batch  # Such a model does not batch.
        inputs = job.request.inputs
        try:
            for name, (form, dtype) in self._inputs.items():
                if name in inputs and inputs[name].dtype.hasobject:
                    inputs[name] = decode(name, read(inputs[name]).tolist(), form, dtype)
        except RequestError as error:
            return [failure(str(error), error.code)]
        return self._backend.execute(batch, open_stream)

    def is_ready(self) -> bool:
        return self._backend.is_ready()
