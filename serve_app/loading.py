"""Loading one version of a model into this process."""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from serve_app.backends import backend_class
from serve_app.backends.base import Backend, Context, Device
from serve_app.errors import LoadError, describe
from serve_app.log import logger
from serve_app.repository.config import CONFIG_FILE, ConfigError, ModelConfig, apply_defaults
from serve_app.repository.scan import ModelSource
from serve_app.repository.validation import validate_complete
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.scheduler import Instance, Scheduler
from serve_app.settings import Settings

T = TypeVar("T")


@dataclass
class LoadedModel:
    config: ModelConfig
    """As the backend completed it."""
    scheduler: Scheduler
    _backend: Backend
    _instances: list[Instance]

    async def unload(self) -> None:
        """Call this when no request is left."""
        try:
            await _run_on(self._instances[0], self._backend.close)
        except LoadError as error:
            logger.error("the model did not unload cleanly: %s", error)
        for instance in self._instances:
            instance.stop()


async def load(
    source: ModelSource, version: int, device: Device, settings: Settings
) -> LoadedModel:
    """Raises LoadError for every way in which that can fail."""
    config = copy.deepcopy(source.config)
    context = Context(
        config, source.directory, version, device, settings.for_backend(config.backend)
    )
    instances = [Instance() for _ in device.instances]
    try:
        # On the thread that will execute, since models keep thread-local state.
        backend = await _run_on(instances[0], lambda: _start(context, settings))
    except LoadError:
        for instance in instances:
            instance.stop()
        raise
    scheduler = Scheduler(BatchQueue(config, source.options), backend, instances)
    return LoadedModel(config, scheduler, backend, instances)


def _start(context: Context, settings: Settings) -> Backend:
    if not context.file.exists():
        raise LoadError(f"the model's file {context.file} does not exist")
    try:
        backend = backend_class(context.config.backend)(context)
        if not settings.disable_auto_complete_config:
            backend.complete_config()
            apply_defaults(context.config)
        validate_complete(context.config)
        backend.start()
    except ConfigError as error:
        raise error.located(context.directory / CONFIG_FILE) from None
    return backend


async def _run_on(instance: Instance, work: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(work())
        except LoadError as error:
            outcome.set_exception(error)
        except BaseException as error:
            logger.debug("the cause of a failed load", exc_info=True)
            outcome.set_exception(LoadError(describe(error)))

    instance.run(run)
    return await asyncio.wrap_future(outcome)
