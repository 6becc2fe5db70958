"""A config's `optimization.execution_accelerators`."""

from serve_app.backends.base import Context
from serve_app.config.model_config import ModelConfig
from serve_app.core.log import logger


def requested(config: ModelConfig) -> dict[str, dict[str, str]]:
    """The parameters of each accelerator in a config, under a name such as `gpu:tensorrt`."""
    lists = config.optimization.execution_accelerators
    return {
        f"{side}:{entry.name}": dict(entry.parameters)
        for side in ("gpu", "cpu")
        for entry in getattr(lists, f"{side}_execution_accelerator")
    }


def field_of(accelerator: str) -> str:
    side, _, name = accelerator.partition(":")
    return f"{side}_execution_accelerator {name!r}"


def in_effect(context: Context) -> dict[str, dict[str, str]]:
    """The accelerators that apply. As in Triton, those for a GPU are ignored elsewhere."""
    found = requested(context.config)
    if context.device.kind != "GPU":
        for name in [name for name in found if name.startswith("gpu:")]:
            del found[name]
            model, kind = context.config.name, context.device.kind
            logger.warning("%s: %s has no effect with KIND_%s", model, field_of(name), kind)
    return found
