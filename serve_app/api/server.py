"""A server inside the caller's process, with no Ray and no ports."""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from serve_app.api.client import Client, as_request
from serve_app.api.service import CLASSIFICATION, InferenceService
from serve_app.api.values import Request, Result, buffers_of, to_array, to_message, to_result
from serve_app.backends import BACKENDS
from serve_app.config.model_config import runs_on
from serve_app.config.settings import Settings
from serve_app.config.strict import explain
from serve_app.control.local_host import LocalHost
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.messages import Response
from serve_app.repository.support import ignored_settings
from serve_app.routing.served_model import ServedModel
from serve_app.scheduling.scheduler import Scheduler

_Path = str | os.PathLike[str]
_SERVE_ONLY_PREFIXES = (
    *("allow_", "grpc_", "http_", "ingress_", "log_", "metrics_", "reuse_"),
    *("api_keys", "local_link", "tcp_link", "serve_proxy", "wait_for_gpus"),
    *("max_connections", "idle_timeout_secs", "client_timeout_secs"),
)


class Server(Client):
    def __init__(self, model_repository: _Path | Sequence[_Path] = (), **settings: Any) -> None:
        """Load the models, and return when they are ready. Raises LoadError if they cannot load."""
        given = _read_settings({"model_repository": model_repository, **settings})
        self._inline: WeakKeyDictionary[ServedModel, bool] = WeakKeyDictionary()
        super().__init__(given.exit_timeout_secs)
        try:
            self._run(self._start(given))
        except BaseException:
            self.close()
            raise

    async def _start(self, settings: Settings) -> None:
        self._host = LocalHost(settings, shares_process=True)
        self._service = InferenceService(self._host.data_plane)
        for warning in ignored_settings(settings):
            logger.warning("%s", warning)
        rows = await self._host.controller.start_up()
        failures = [f"{row.name} failed to load: {row.reason}" for row in rows if row.reason]
        if failures and settings.exit_on_error:
            raise LoadError("; ".join(dict.fromkeys(failures)))
        for failure in failures:
            logger.error("%s", failure)
        self._host.controller.start_polling()

    async def _release(self) -> None:
        await self._host.close()

    def infer(
        self,
        request: Request | str,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **fields: Any,
    ) -> Result:
        """Wait for a result. An idle model runs on the calling thread, to spare four hand-offs."""
        request = as_request(request, inputs, fields)
        self._check_open()
        model = self._host.data_plane.find(request.model, str(request.version))
        scheduler = model.servable
        needs_loop = timeout is not None or CLASSIFICATION in (request.parameters or ())
        if needs_loop or not (isinstance(scheduler, Scheduler) and self._can_run_inline(model)):
            return super().infer(request, timeout=timeout)
        message = to_message(request, to_array)
        buffers = buffers_of(request) if request.into else None
        model.signature.check_tensors(message)
        if (instance := scheduler.borrow_instance()) is None:
            return super().infer(request)
        answers: list[Response] = []
        try:
            model.submit(message, answers.append, scheduler.run_inline)
        finally:
            scheduler.return_instance(instance)
        return to_result(answers[0], buffers)

    def default_version(self, model: str) -> str:
        """The version that has the most traffic, or else the highest."""
        return self._host.data_plane.find(model).version

    def _can_run_inline(self, model: ServedModel) -> bool:
        """Whether nothing on a request's way needs the loop, or the instance's own thread."""
        if (inline := self._inline.get(model)) is None:
            config, batching = model.config, model.config.dynamic_batching
            waits = batching.max_queue_delay_microseconds or batching.preserve_ordering
            threaded = runs_on(config) in BACKENDS and BACKENDS[runs_on(config)].threaded
            is_routed = model.options is not None  # Its traffic may be split.
            inline = self._inline[model] = threaded and not (waits or model.cached or is_routed)
        return inline and not model.tracer.on


def _read_settings(given: dict[str, Any]) -> Settings:
    for name in given:
        if name.startswith(_SERVE_ONLY_PREFIXES):
            raise LoadError(f"{name} is a setting of `manta serve`; a Server has no use for it")
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise LoadError(explain(error).replace("--model-repository", "model_repository")) from None
