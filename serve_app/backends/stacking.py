"""Batches for runtimes that take one set of tensors: requests stacked, and outputs split again."""

import abc
from collections.abc import Collection

from serve_app.backends.base import Backend
from serve_app.backends.stacker import Stacker
from serve_app.backends.staging import RunOnGpu, StagedBatches
from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import Array, read, strings
from serve_app.scheduling.job import Job, OpenStream


class StackingBackend(Backend):
    """A backend whose runtime takes one set of tensors for a whole batch."""

    text_inputs: Collection[str] = ()
    """The BYTES inputs that the runtime takes as `str`. A request with other bytes fails alone."""

    @abc.abstractmethod
    def prepare(self, config: ModelConfig) -> None:
        """Check the config against the model. This copy also lists the tensors of sequences."""

    @abc.abstractmethod
    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        """Run the model on the stacked inputs, and return the named outputs."""

    def staged_run(self) -> RunOnGpu | None:
        """Its `run` for tensors on the GPU, if it has one for this model.

        That is given inputs that are complete, and a stream that it may use. The outputs must be
        complete too, and must neither change afterwards nor share memory with an input.
        """
        return None

    def start(self) -> None:
        config = with_hidden_tensors(self.context.config)
        self.prepare(config)
        device = self.context.device
        self._stacker: Stacker | StagedBatches = Stacker(config, self.run)
        if self.context.gpu_staging and device.kind == "GPU" and (run := self.staged_run()):
            self._stacker = StagedBatches(config, run, len(device.instances))
            self.copies_ahead = not config.HasField("sequence_batching")

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response]:
        requests = [job.request for job in batch]
        if not self.text_inputs:
            return self.execute_requests(requests)
        errors = {request: _decode_text(request, self.text_inputs) for request in requests}
        valid = [request for request in requests if errors[request] is None]
        responses = iter(self.execute_requests(valid) if valid else ())
        return [errors[request] or next(responses) for request in requests]

    def execute_requests(self, requests: list[Request]) -> list[Response]:
        return self._stacker.execute(requests)


def _decode_text(request: Request, names: Collection[str]) -> Response | None:
    """Decode the named inputs in place. Returns the error response if one is not UTF-8."""
    for name in request.inputs.keys() & names:
        array = read(request.inputs[name])
        try:
            request.inputs[name] = strings([item.decode() for item in array.flat], array.shape)
        except UnicodeDecodeError:
            return failure(f"input {name!r} must be UTF-8 text", Code.INVALID_ARG)
    return None
