"""Loading one version of a model into this process: its backend, instances and scheduler."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import gc
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from serve_app.backends import BACKENDS, backend_class
from serve_app.backends.base import USE_CPU_INSTEAD, Backend, Context, Device, NoGpuError
from serve_app.backends.stacking import StackingBackend
from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.config.image_inputs import decodes_images
from serve_app.config.model_config import (
    TABLE_BACKENDS,
    ConfigError,
    Group,
    ModelConfig,
    apply_defaults,
    runs_on,
)
from serve_app.config.serve_options import ServeOptions
from serve_app.config.settings import Settings
from serve_app.config.validation import validate_complete
from serve_app.control import model_files
from serve_app.core.errors import LoadError, describe
from serve_app.core.log import logger
from serve_app.core.runtime_folder import runtime_folder
from serve_app.core.tasks import spawn
from serve_app.repository import lfs
from serve_app.repository.environments.entering import require_entered
from serve_app.repository.source import OPTIONS_FILE, ModelSource
from serve_app.routing.model_calls import ModelCaller, ServerContext
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.cuda_regions import CudaRegionExecutor
from serve_app.scheduling.execution_time import (
    QUICK_IN_A_POOL_S,
    QUICK_S,
    QUICK_WITHOUT_OVERLAP_S,
    ExecutionTime,
)
from serve_app.scheduling.executions import ExecutionCounters, TimeLimit
from serve_app.scheduling.instance import Instance, Worker
from serve_app.scheduling.job import Executor, Queue
from serve_app.scheduling.padding import PaddedExecutor, Padding
from serve_app.scheduling.padding_check import why_padding_is_unsafe
from serve_app.scheduling.rate_limiter import RateLimitedExecutor
from serve_app.scheduling.scheduler import Scheduler
from serve_app.scheduling.sequence_inputs import SequenceInputs
from serve_app.scheduling.sequences import SequenceBatcher
from serve_app.scheduling.shared_loop import new_instance
from serve_app.scheduling.shared_threads import SharedInstance, SharedThreads
from serve_app.scheduling.slot_queue import SlotQueue
from serve_app.scheduling.warm_up import warm_up
from serve_app.storage import node_cache
from serve_app.telemetry.counts import ModelKey
from serve_app.telemetry.machine import own_gpu

T = TypeVar("T")


class InPool(NamedTuple):
    """What a pool gives each of its models."""

    threads: SharedThreads | None
    """None if the model is the pool's only one."""
    wrap: Callable[[Executor], Executor]
    holder: object
    """Holds the model's files on this node, past an eviction."""


@dataclass
class ModelRunner:
    key: ModelKey
    config: ModelConfig
    """The config, as the backend completed it."""
    servable: Scheduler | SequenceBatcher
    scheduler: Scheduler
    backend: Backend
    calls: ModelCaller
    _instances: list[Instance]
    """Those that have a thread of their own."""
    _cleanup: contextlib.ExitStack

    @property
    def is_idle(self) -> bool:
        """Whether it could be unloaded without a client noticing."""
        if isinstance(self.servable, SequenceBatcher) and self.servable.has_sequences:
            return False
        return not (self.servable.unfinished or self.scheduler.executions.running)

    async def sequences_ended(self) -> None:
        if isinstance(self.servable, SequenceBatcher):
            await self.servable.sequences_ended()

    async def unload(self, settings: Settings) -> None:
        """Close the backend, once no request is left. One that takes too long is abandoned."""
        instances = self._instances or [Instance()]
        with self._cleanup:
            await _close(self.config.name, self.backend.close, instances, settings)


def capacity(config: ModelConfig, device: Device) -> int:
    """How many requests a model can run at once."""
    batches = config.HasField("dynamic_batching")
    return len(device.instances) * (max(1, config.max_batch_size) if batches else 1)


async def load(
    source: ModelSource,
    version: int,
    device: Device,
    settings: Settings,
    server: ServerContext,
    pool: InPool | None = None,
) -> ModelRunner:
    """Load a model version and warm it up. Raises LoadError for every way that this can fail."""
    try:
        return await _load(source, version, device, settings, server, pool)
    except NoGpuError as error:
        if not device.is_automatic:
            raise LoadError(
                f"the model is placed on a GPU, but {error}; {USE_CPU_INSTEAD}"
            ) from None
        logger.warning("%s runs on the CPU, although there is a GPU: %s", source.id, error)
    on_cpu = dataclasses.replace(source, config=copy.deepcopy(source.config))
    for group in on_cpu.config.instance_group:
        group.kind = Group.KIND_CPU
        del group.gpus[:]
    return await _load(on_cpu, version, Device("CPU", device.instances), settings, server, pool)


async def _load(
    source: ModelSource,
    version: int,
    device: Device,
    settings: Settings,
    server: ServerContext,
    pool: InPool | None,
) -> ModelRunner:
    require_entered(source.environment, source.is_environment_optional)
    config = copy.deepcopy(source.config)
    calls = ModelCaller(source.id, version, server)
    cleanup = contextlib.ExitStack()
    holder = pool.holder if pool else object()
    if pool is None:
        cleanup.callback(node_cache.release, holder)
    try:
        files = await asyncio.to_thread(
            model_files.fetch, source, config, version, settings.model_cache, holder
        )
    except BaseException:
        cleanup.close()
        raise
    directory = files.directory
    backend_settings = settings.for_backend(config.backend)
    context = Context(
        config,
        directory,
        version,
        device,
        backend_settings,
        calls,
        files.script,
        pool is not None and pool.threads is not None,
        settings.gpu_staging,
        source.options,
    )
    completes = source.folder.lists_no_tensors or not settings.disable_auto_complete_config
    shared = _shared_instances(config, device, pool)
    # With shared threads, this one instance only loads the model.
    has_one = shared or len(device.instances) == 1
    instances = [new_instance()] if has_one else [Instance() for _ in device.instances]
    made: list[Backend] = []  # The thread may make it after the load is cancelled.

    def discard() -> None:
        wait([_submit(other, lambda: None) for other in instances[1:]])  # One may be warming up.
        cleanup.close()
        if made:
            _release(made.pop())

    try:
        # On the thread that will execute, since models keep thread-local state.
        await _run_on(instances[0], lambda: made.append(_open(context)))
        backend = made[0]
        await _run_on(instances[0], lambda: _start(backend, completes))
        if backend.copies_ahead and shared:
            shared += _shared_instances(config, device, pool)
        elif backend.copies_ahead:
            instances += [Instance() for _ in device.instances]
        gpu = await asyncio.to_thread(own_gpu) if device.kind == "GPU" else ""
        key = ModelKey(source.id, version, gpu)
        batched = config.max_batch_size > 0
        counters = ExecutionCounters(calls.recorder.model_counters[key], gpu, batched)
        limit = None
        if seconds := source.options.execution_timeout_s:
            limit = TimeLimit(seconds, server.model_is_stuck, server.data_plane.changed.notify)
        executor, padding = await _run_on(instances[0], lambda: _executor(context, source, backend))
        if settings.allow_client_shm:
            executor = CudaRegionExecutor(executor)
        if pool is not None:
            executor = pool.wrap(executor)
        if limiter := _rate_limiter(executor, source.id.label(version), context, settings, server):
            executor = limiter
            cleanup.callback(limiter.close)
        scheduler, servable = _schedule(
            context, source.options, executor, padding, shared or instances, counters, limit
        )
        if limiter is not None:
            scheduler.before_start.append(functools.partial(limiter.acquire, scheduler.queued))
        calls.running = scheduler.running
        scheduler.on_cancel = calls.cancel_abandoned
        calls.warming_up = True
        for instance in instances:
            await _run_on(instance, lambda: warm_up(config, directory, backend))
        calls.warming_up = False
    except BaseException as error:
        closing = spawn(_close(config.name, discard, instances, settings))
        if not isinstance(error, Exception):  # A cancellation does not wait for the model's code.
            raise
        await asyncio.shield(closing)
        if isinstance(error, NoGpuError) or not isinstance(error, LoadError):
            raise
        located = source.file.locate(error) if isinstance(error, ConfigError) else error
        located = type(located)(files.as_users_know(str(located)))
        raise await asyncio.to_thread(lfs.explain, located, source.folder, version) from None
    if shared:
        instances.pop().stop()
    return ModelRunner(key, config, servable, scheduler, backend, calls, instances, cleanup)


def _shared_instances(config: ModelConfig, device: Device, pool: InPool | None) -> list[Worker]:
    """A Python model keeps a thread even in a pool, since its code may have thread-local state."""
    if pool is None or pool.threads is None or not BACKENDS[runs_on(config)].threaded:
        return []
    return [SharedInstance(pool.threads) for _ in device.instances]


async def _close(
    name: str, close: Callable[[], None], instances: list[Instance], settings: Settings
) -> None:
    """Run `close` once the first instance is free, and then end the instances' threads."""

    def close_and_stop() -> None:
        try:
            close()
        finally:
            for instance in instances:
                instance.stop()

    timeout_s = max(1, settings.exit_timeout_secs)
    try:
        await asyncio.wait_for(_run_on(instances[0], close_and_stop), timeout_s)
    except TimeoutError:
        logger.error("%s is abandoned: it did not stop in %g s", name, timeout_s)
    except LoadError as error:
        logger.error("the model did not unload cleanly: %s", error)


def _release(backend: Backend) -> None:
    """Close the backend of a failed load, and free its memory now, before a retry needs it."""
    try:
        backend.close()
    finally:
        vars(backend).clear()  # The error's traceback refers to the backend.
        gc.collect()


def _open(context: Context) -> Backend:
    if not (context.options.source or context.file.exists()):
        raise LoadError(f"the model's file {context.file} does not exist")
    return backend_class(runs_on(context.config))(context)


def _start(backend: Backend, completes: bool) -> None:
    if completes:
        backend.complete_config()
        apply_defaults(backend.context.config)
    validate_complete(backend.context.config)
    backend.start()


def _executor(
    context: Context, source: ModelSource, backend: Backend
) -> tuple[Executor, Padding | None]:
    executor: Executor = backend
    if decodes_images(context.config):
        from serve_app.backends.images.decoding import ImageExecutor  # It imports Pillow.

        executor = ImageExecutor(backend)
    if padding := _padding(context, source, backend):
        executor = PaddedExecutor(padding, executor)
    return executor, padding


def _rate_limiter(
    executor: Executor, label: str, context: Context, settings: Settings, server: ServerContext
) -> RateLimitedExecutor | None:
    """An instance's name starts with its group's. As in Triton, the CPU counts as device 0."""
    config, device = context.config, context.device
    groups = [x for x in config.instance_group if device.instances[0].startswith(f"{x.name}_")]
    group = max(groups, key=lambda each: len(each.name), default=config.instance_group[0])
    if settings.rate_limit == "off" or not group.rate_limiter.resources:
        return None
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    where = re.sub(r"\W", "_", gpu) if gpu and device.kind != "CPU" else "0"
    folder = runtime_folder() / f"resources-{settings.http_port}-{settings.grpc_port}"
    available = settings.rate_limit_resource
    find_cycle = functools.partial(server.find_cycle, for_resource=True)
    return RateLimitedExecutor(
        executor, label, group.rate_limiter, where, available, folder, find_cycle
    )


def _schedule(
    context: Context,
    options: ServeOptions,
    executor: Executor,
    padding: Padding | None,
    instances: Sequence[Worker],
    counters: ExecutionCounters,
    limit: TimeLimit | None,
) -> tuple[Scheduler, Scheduler | SequenceBatcher]:
    config = context.config
    inputs = SequenceInputs(config, context.directory)
    queue = _queue(config, options, padding, inputs)
    if isinstance(instances[0], SharedInstance):
        estimate = ExecutionTime(QUICK_IN_A_POOL_S, QUICK_IN_A_POOL_S)
    else:
        holds_gil = runs_on(config) in ("python", *TABLE_BACKENDS)  # For most of a short call.
        quick_s = QUICK_WITHOUT_OVERLAP_S if holds_gil else QUICK_S
        estimate = ExecutionTime(quick_s, QUICK_WITHOUT_OVERLAP_S)
    scheduler = Scheduler(queue, executor, instances, counters, limit, estimate)
    if config.HasField("sequence_batching"):
        return scheduler, SequenceBatcher(config, options, inputs, scheduler)
    return scheduler, scheduler


def _padding(context: Context, source: ModelSource, backend: Backend) -> Padding | None:
    """The model's padding, if it asks for any and its answers stay as they are."""
    options = source.options
    if not (options.padding or options.trim):
        return None
    file, on_cpu = source.folder.path(OPTIONS_FILE), context.device.kind == "CPU"
    try:
        padding = Padding(context.config, options, on_cpu, backend.symbolic_shapes())
    except LoadError as error:
        raise LoadError(f"{file}: {error}") from None
    if padding.unknown:
        logger.warning("%s: %s", file, padding.advice())
        return None
    # Python code is not run on made-up requests, since it may have side effects.
    is_graph = isinstance(backend, StackingBackend)
    if is_graph and (cause := why_padding_is_unsafe(context.config, padding, backend)):
        logger.warning("%s: requests are not padded, since %s", file, cause)
        return None
    return padding


def _queue(
    config: ModelConfig, options: ServeOptions, padding: Padding | None, inputs: SequenceInputs
) -> Queue:
    if not config.HasField("sequence_batching"):
        return BatchQueue(config, options, padding)
    if not config.sequence_batching.HasField("oldest"):
        return SlotQueue(config, inputs.filler)
    # The oldest strategy is dynamic batching of each sequence's next request.
    oldest, as_dynamic = config.sequence_batching.oldest, with_hidden_tensors(config)
    as_dynamic.dynamic_batching.preferred_batch_size.extend(oldest.preferred_batch_size)
    as_dynamic.dynamic_batching.max_queue_delay_microseconds = oldest.max_queue_delay_microseconds
    # The sequence batcher has applied the limits. A refusal here would skip a request.
    return BatchQueue(as_dynamic, ServeOptions(max_queued_requests=2**62, max_queued_bytes=2**62))


async def _run_on(instance: Instance, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_submit(instance, work))


def _submit(instance: Instance, work: Callable[[], T]) -> Future[T]:
    """Queue work on an instance. It runs even if nobody waits for it any more."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except LoadError as error:
            outcome.set_exception(error)
        except BaseException as error:
            logger.debug("the cause of a failed load", exc_info=True)
            outcome.set_exception(LoadError(describe(error)))

    instance.run(run)
    return outcome
