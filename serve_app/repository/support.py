"""Finding the config fields and settings that Manta ignores, and the runtimes that are missing."""

import importlib.util
import os
from collections.abc import Iterable, Iterator

from serve_app.backends import BACKENDS, OPENVINO_PROVIDER, accelerators
from serve_app.config.hub_source import COMMIT_PARAMETER
from serve_app.config.model_config import ModelConfig, is_cached, runs_on
from serve_app.config.serve_options import INGRESS_POOL
from serve_app.config.setting_lists import READERS
from serve_app.config.settings import Settings
from serve_app.config.strict import suggest
from serve_app.telemetry.recorder import FIRST_RESPONSE

_BY_BACKEND = ("model_operations", "batch_input", "batch_output")
_IGNORED_IN_ENSEMBLES = (*_BY_BACKEND, "parameters", "model_warmup")
_IGNORED_IN_GROUPS = ("secondary_devices", "host_policy")


def ignored_fields(config: ModelConfig, settings: Settings) -> Iterator[str]:
    """The fields that a config sets, as its author wrote it, to no effect."""
    fields = _fields_set(config)
    if "cc_model_filenames" in fields:
        yield "cc_model_filenames"
    if config.response_cache.enable and not is_cached(config):
        yield "response_cache (the model streams, or runs sequences)"
    elif config.response_cache.enable and not settings.cache.size:
        yield "response_cache (the server has no --cache-config local,size=BYTES)"
    for control in config.model_metrics.metric_control:
        if control.metric_identifier.family != FIRST_RESPONSE:
            yield f"model_metrics for {control.metric_identifier.family!r}"
    if config.platform == "ensemble":
        yield from (field for field in fields if field in _IGNORED_IN_ENSEMBLES)
        if any(entry.HasField("reshape") for entry in (*config.input, *config.output)):
            yield "reshape"
        if any(step.model_namespace for step in config.ensemble_scheduling.step):
            yield "model_namespace"
        if config.HasField("model_repository_agents"):
            yield "model_repository_agents"
        return
    backend = BACKENDS[runs_on(config)]
    yield from (field for field in fields if field in _BY_BACKEND and field not in backend.fields)
    for state in config.sequence_batching.state:
        yield from (f"state.{name}" for name in _fields_set(state) if name.startswith("use_"))
    for name in _fields_set(config.optimization):
        # Pinned memory is on in every served config, which clients send back with their changes.
        by_default = name.endswith("_pinned_memory") and getattr(config.optimization, name).enable
        field = f"optimization.{name}"
        if field in backend.fields or by_default:
            continue
        if name == "execution_accelerators":
            unknown = accelerators.requested(config).keys() - backend.accelerators
            yield from map(accelerators.field_of, sorted(unknown))
        else:
            yield field
    for group in config.instance_group:
        for name in _fields_set(group):
            if name in _IGNORED_IN_GROUPS:
                yield f"instance_group.{name}"
        if group.HasField("rate_limiter") and settings.rate_limit == "off":
            yield "instance_group.rate_limiter (the server has no --rate-limit execution_count)"
        if group.passive:
            yield "instance_group.passive (the group is not started)"
    for key in sorted(config.parameters):
        if not backend.reads_parameter(key) and key != COMMIT_PARAMETER:
            yield f"parameters[{key!r}]"


def missing_runtimes(config: ModelConfig) -> Iterator[str]:
    """The commands that install what a model needs and this environment lacks."""
    backend = BACKENDS[runs_on(config)]
    if backend.package and importlib.util.find_spec(backend.package) is None:
        yield backend.install_command
    used = accelerators.requested(config).keys() & backend.accelerators
    if "cpu:openvino" in used and importlib.util.find_spec(OPENVINO_PROVIDER) is None:
        yield f"pip install {OPENVINO_PROVIDER.replace('_', '-')}"


def ignored_settings(settings: Settings) -> Iterator[str]:
    """Warnings about the server's own settings."""
    follows = settings.polls or settings.ovms_config
    if "repository_poll_secs" in settings.model_fields_set and not follows:
        yield "repository_poll_secs has no effect unless model_control_mode is poll, and it is > 0"
    if settings.rate_limit_resource and settings.rate_limit == "off":
        yield "rate_limit_resource has no effect unless rate_limit is execution_count"
    if settings.backend_directory and not os.path.isdir(settings.backend_directory):
        yield f"backend_directory {settings.backend_directory} is not a folder on this machine"
    if (pool := settings.pools.get(INGRESS_POOL)) is not None:
        for name in sorted(pool.model_fields_set - {"max_resident_bytes"}):
            yield (
                f"pools.{INGRESS_POOL}.{name} has no effect, since that pool's models run in the "
                "ingress: use ingress_replicas and ingress_options, or give the pool another name"
            )
    for setting, read in READERS.items():
        for name in read(getattr(settings, setting)).ignored:
            yield f"{setting} {name!r} has no effect in Manta"
    for name, keys in settings.backend_config.items():
        backends = [info for known, info in BACKENDS.items() if name in ("", known)]
        for key in keys:
            if not any(key in info.settings for info in backends):
                yield f"backend_config {f'{name},{key}'.lstrip(',')!r} has no effect in Manta"


def unused_resources(configs: Iterable[ModelConfig], settings: Settings) -> Iterator[str]:
    """Warnings about the rate limiter's resources that no model needs, as after a typing error."""
    if settings.rate_limit == "off":
        return
    groups = (group for config in configs for group in config.instance_group)
    needed = {each.name for group in groups for each in group.rate_limiter.resources}
    for name in sorted({text.split(":")[0] for text in settings.rate_limit_resource} - needed):
        hint = suggest(name, sorted(needed))
        yield f"rate_limit_resource names {name!r}, which none of these models needs{hint}"


def _fields_set(message: ModelConfig) -> list[str]:
    return [field.name for field, _ in message.ListFields()]
