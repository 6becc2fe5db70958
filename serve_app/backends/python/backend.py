"""Runs the `TritonPythonModel` of a `model.py`."""

import contextlib
import json
import traceback
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format

from serve_app.backends.base import Backend, Context
from serve_app.backends.python.importing import import_model
from serve_app.backends.python.model_config import ModelConfig
from serve_app.backends.python.request import InferenceRequest
from serve_app.backends.python.response import InferenceResponse
from serve_app.errors import Code, LoadError, RequestError, describe
from serve_app.log import logger
from serve_app.messages import Request, Response, failure
from serve_app.repository.config_json import config_to_dict


class PythonBackend(Backend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        with self._users_code():
            self._class: Any = getattr(import_model(context), "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise LoadError(f"{context.file} needs a class TritonPythonModel with a method execute")

    def complete_config(self) -> None:
        if not hasattr(self._class, "auto_complete_config"):
            return
        config = self.context.config
        with self._users_code():
            completed = self._class.auto_complete_config(ModelConfig(self._config_json()))
            if not isinstance(completed, ModelConfig):
                raise TypeError("auto_complete_config must return the config that it was given")
            config.CopyFrom(json_format.ParseDict(completed.as_dict(), type(config)()))

    def start(self) -> None:
        context = self.context
        args = {
            "model_config": self._config_json(),
            "model_instance_kind": context.device.kind,
            "model_instance_name": context.device.instances[0],
            "model_instance_device_id": "0",
            "model_repository": str(context.directory),
            "model_version": str(context.version),
            "model_name": context.config.name,
        }
        with self._users_code():
            self._model = self._class()
            if hasattr(self._model, "initialize"):
                self._model.initialize(args)

    def execute(self, batch: list[Request]) -> list[Response]:
        answers = self._model.execute([InferenceRequest(request) for request in batch])
        if not isinstance(answers, list | tuple) or len(answers) != len(batch):
            got = len(answers) if isinstance(answers, list | tuple) else type(answers).__name__
            raise RequestError(
                f"execute must return a list with one response for each of its {len(batch)} "
                f"requests, not {got}",
                Code.INTERNAL,
            )
        return list(map(_export, answers, batch))

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            with self._users_code():
                self._model.finalize()

    def _config_json(self) -> str:
        return json.dumps(config_to_dict(self.context.config))

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        """Log the traceback of whatever is raised, and name the model's own line in the error."""
        try:
            yield
        except BaseException as error:
            folder = str(self.context.directory)
            frames = traceback.extract_tb(error.__traceback__)
            ours = [
                index for index, frame in enumerate(frames) if frame.filename.startswith(folder)
            ]
            place = str(self.context.file)
            if ours:
                place = f"{frames[ours[-1]].filename}:{frames[ours[-1]].lineno}"
                lines = "".join(traceback.format_list(frames[ours[0] :]))
                logger.error("Traceback (most recent call last):\n%s%s", lines, describe(error))
            raise LoadError(f"{place}: {describe(error)}") from None


def _export(answer: object, request: Request) -> Response:
    """A response that cannot be sent fails only its own request."""
    if not isinstance(answer, InferenceResponse):
        kind = type(answer).__name__
        return failure(f"execute returned a {kind}, not an InferenceResponse", Code.INTERNAL)
    try:
        return answer._export(request.outputs)
    except Exception as error:
        return failure(f"the model's response cannot be sent: {describe(error)}", Code.INTERNAL)
