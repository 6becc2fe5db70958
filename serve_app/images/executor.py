"""Decoding on the model's own threads, so that it holds up no event loop."""

from collections.abc import Sequence

from serve_app.backends.base import Backend
from serve_app.errors import RequestError
from serve_app.images.decoding import decode
from serve_app.images.form import PARAMETER, Form, KnowsForms, image_inputs
from serve_app.messages import Response, failure
from serve_app.repository.config import ConfigError
from serve_app.scheduling.job import Job, OpenOutlet
from serve_app.signature import Signature
from serve_app.tensors import read


class ImageExecutor:
    def __init__(self, backend: Backend) -> None:
        config = backend.context.config
        if config.max_batch_size:  # The queue would need the sizes of images not yet decoded.
            raise ConfigError(f"parameter {PARAMETER} needs max_batch_size 0", f'"{PARAMETER}"')
        specs = Signature(config).inputs
        known = backend.input_forms if isinstance(backend, KnowsForms) else {}
        self._backend = backend
        self._inputs = {
            name: (known.get(name) or Form.of(specs[name].dims), specs[name].dtype)
            for name in image_inputs(config)
        }

    def execute(self, batch: list[Job], outlet: OpenOutlet) -> Sequence[Response | None]:
        (job,) = batch  # Such a model does not batch.
        inputs = job.request.inputs
        try:
            for name, (form, dtype) in self._inputs.items():
                if name in inputs and inputs[name].dtype.hasobject:
                    inputs[name] = decode(name, read(inputs[name]).tolist(), form, dtype)
        except RequestError as error:
            return [failure(str(error), error.code)]
        return self._backend.execute(batch, outlet)

    def is_ready(self) -> bool:
        return self._backend.is_ready()
