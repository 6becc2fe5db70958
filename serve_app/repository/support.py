"""Which config fields and settings Manta acts on. Each of the others is refused or warned of."""

from collections.abc import Iterator

from serve_app.backends import BACKENDS
from serve_app.repository.config import ConfigError, ModelConfig
from serve_app.settings import Settings

# Without these a model would give wrong answers, or skip a check that its owner asked for.
_REFUSED = (
    "ensemble_scheduling",
    "sequence_batching",
    "batch_input",
    "batch_output",
    "model_repository_agents",
)
_IGNORED = (
    "runtime",
    "cc_model_filenames",
    "metric_tags",
    "model_metrics",
    "model_warmup",
    "response_cache",
)
_IGNORED_IN_GROUPS = ("rate_limiter", "secondary_devices", "host_policy")


def refuse_unsupported(config: ModelConfig) -> None:
    given = _given(config)
    for field in _REFUSED:
        if field in given:
            raise ConfigError(f"Manta does not support {field}", field)
    if config.model_transaction_policy.decoupled:
        raise ConfigError("Manta does not support decoupled models", "decoupled")
    if config.backend not in BACKENDS:
        raise ConfigError(
            f"Manta has no backend {config.backend or config.platform!r}; "
            f"it has {', '.join(BACKENDS)}",
            "(?:backend|platform)",
        )


def ignored_fields(config: ModelConfig) -> Iterator[str]:
    """The fields that a config sets, as its author wrote it, to no effect."""
    backend = BACKENDS[config.backend]
    given = _given(config)
    yield from (field for field in _IGNORED if field in given)
    if "model_operations" in given and "model_operations" not in backend.fields:
        yield "model_operations"
    for name in _given(config.optimization):
        if (field := f"optimization.{name}") not in backend.fields:
            yield field
    for group in config.instance_group:
        yield from (
            f"instance_group.{name}" for name in _given(group) if name in _IGNORED_IN_GROUPS
        )
        if group.passive:
            yield "instance_group.passive (the group is not started)"
    for key in sorted(config.parameters):
        if not backend.reads_parameter(key):
            yield f"parameters[{key!r}]"


def ignored_settings(settings: Settings) -> Iterator[str]:
    """Warnings about the server's own settings."""
    if settings.model_control_mode != "none":
        yield (
            f"model_control_mode is {settings.model_control_mode}, "
            "but Manta loads models only at start-up"
        )
    for name, given in settings.backend_config.items():
        backends = [info for known, info in BACKENDS.items() if name in ("", known)]
        for key in given:
            if not any(key in info.settings for info in backends):
                yield f"backend_config {f'{name},{key}'.lstrip(',')!r} has no effect in Manta"


def _given(message: ModelConfig) -> list[str]:
    return [field.name for field, _ in message.ListFields()]
