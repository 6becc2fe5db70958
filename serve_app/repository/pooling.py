"""Whether a model runs in a pool, or in a deployment of its own."""

import functools
from typing import NamedTuple

from serve_app.backends import BACKENDS
from serve_app.config.model_config import Group, ModelConfig, runs_on
from serve_app.config.serve_options import (
    INGRESS_POOL,
    NO_POOL,
    DeploymentOptions,
    ServeOptions,
)
from serve_app.config.settings import Settings
from serve_app.config.strict import suggest

DEFAULT_POOL = "default"
"""The pool of a model that loads on demand, and names none."""
_PLACEMENT = ("runtime_env", "resources", "accelerator_type", "label_selector")
_suggest = functools.lru_cache(suggest)  # Thousands of models name the same pool.


class PoolChoice(NamedTuple):
    pool: str = ""
    """Empty if the model has a deployment of its own."""
    obstacle: str = ""
    """What keeps it out of the pool that it was to join."""
    warnings: tuple[str, ...] = ()


def default_pool(settings: Settings) -> str:
    """The pool that models join if their own serve.yaml names none."""
    return _pool_named(settings.model_defaults)


def _pool_named(options: ServeOptions) -> str:
    if options.pool == NO_POOL:
        return ""
    return options.pool or (DEFAULT_POOL if options.load == "on_demand" else "")


def choose_pool(
    config: ModelConfig, own: ServeOptions, has_environment: bool, settings: Settings
) -> PoolChoice:
    """`own` is the model's serve.yaml, without the defaults."""
    options = settings.for_model(own)
    name = _pool_named(options)
    if not name:
        if own.load == "on_demand":
            return PoolChoice(warnings=("load has no effect, since pool is none",))
        return PoolChoice()
    if has_environment:
        obstacle = "it has a Python environment of its own"
    elif name == INGRESS_POOL and config.HasField("sequence_batching"):
        obstacle = "its sequences would end whenever an ingress is replaced"
    else:
        obstacle = _lacking(config, own, name, settings)
    if not own.pool:
        obstacle = obstacle or _needs_consent(config, own, options)
    if not obstacle:
        return PoolChoice(name, warnings=_warnings(config, own, name, settings))
    asked = " and ".join(sorted(own.model_fields_set & {"pool", "load"}))
    warning = f"{asked} cannot take effect: it stays out of pool {name!r}, since {obstacle}"
    return PoolChoice("", obstacle, (warning,) if own.pool or own.load == "on_demand" else ())


def _lacking(config: ModelConfig, own: ServeOptions, name: str, settings: Settings) -> str:
    """What the model needs, and the pool's replicas do not have."""
    pool = settings.for_pool(name)
    wanted, offered = own.ray_actor_options, pool.ray_actor_options
    on_gpu = any(
        group.kind in (Group.KIND_GPU, Group.KIND_MODEL) for group in config.instance_group
    )
    if (on_gpu or wanted.num_gpus) and not settings.force_cpu:
        if not offered.num_gpus:
            lacking = "ingress_options" if name == INGRESS_POOL else "the pool"
            return f"it needs a GPU, and {lacking} has no num_gpus"
        if (wanted.num_gpus or 0) > offered.num_gpus:
            return f"it needs {wanted.num_gpus:g} GPUs, and the pool has {offered.num_gpus:g}"
    for option in _PLACEMENT:
        if getattr(wanted, option) and getattr(wanted, option) != getattr(offered, option):
            return f"its {option} differs from the pool's"
    if config.HasField("sequence_batching") and pool.autoscaling_config:
        return "sequences need fixed replicas, and the pool scales"
    return ""


def _needs_consent(config: ModelConfig, own: ServeOptions, options: ServeOptions) -> str:
    """Why the defaults alone do not put this model in a pool."""
    if runs_on(config) == "vllm":
        return "a vLLM model joins only if its serve.yaml names the pool"
    has_code = runs_on(config) in ("python", "mlflow") or options.trust_remote_code
    if has_code and not options.pool_python:
        return "a Python model joins only if its serve.yaml names the pool, or with pool_python"
    if given := _options_of_the_pool(own):
        return f"its serve.yaml sets {given[0]}"
    return ""


def _options_of_the_pool(own: ServeOptions) -> list[str]:
    """What a model's serve.yaml sets, though in a pool only the pool can."""
    given = own.model_fields_set & set(DeploymentOptions.model_fields) - {"ray_actor_options"}
    return sorted(given | own.ray_actor_options.model_fields_set & {"num_cpus", "memory"})


def _warnings(
    config: ModelConfig, own: ServeOptions, name: str, settings: Settings
) -> tuple[str, ...]:
    unused = _options_of_the_pool(own)
    setting = "ingress_replicas or ingress_options" if name == INGRESS_POOL else "pools"
    warnings = [f"{what} has no effect in pool {name!r}: set it in {setting}" for what in unused]
    group, *others = config.instance_group
    has_threads = BACKENDS[runs_on(config)].threaded and not config.HasField("sequence_batching")
    if others or set(group.gpus) - {0} or (group.count > 1 and not has_threads):
        where = f"each replica of pool {name!r}"
        warnings.append(f"instance_group is cut down to what one process can run, in {where}")
    known = (*settings.pools, INGRESS_POOL)
    if name not in known and (hint := _suggest(name, known)):
        warnings.append(f"pools has no {name!r}, so that pool gets default options{hint}")
    return tuple(warnings)
