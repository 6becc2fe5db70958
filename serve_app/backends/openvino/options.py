"""Reading the OpenVINO backend's `parameters` from a config."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from serve_app.backends.base import Context
from serve_app.config.model_config import ConfigError, says_yes
from serve_app.config.strict import explain

T = TypeVar("T")

_HINTS = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


def is_yes(context: Context, key: str) -> bool:
    return says_yes(_choice(context, key, "YES", "NO", "TRUE", "FALSE"))


def table(context: Context, key: str, form: type[dict[str, T]]) -> dict[str, T]:
    """Parse a parameter that holds a JSON object."""
    try:
        return TypeAdapter(form).validate_json(context.text(key) or "{}")
    except ValidationError as error:
        raise ConfigError(f"parameter {key}: {explain(error)}", f'"{key}"') from None


def properties(context: Context) -> dict[str, str]:
    """The properties with which OpenVINO compiles the model."""
    found = {}
    for key in ("INFERENCE_NUM_THREADS", "COMPILATION_NUM_THREADS"):
        if context.text(key):
            found[key] = str(context.number(key, 0))
    if hint := _choice(context, "PERFORMANCE_HINT", *_HINTS):
        found["PERFORMANCE_HINT"] = hint
    if streams := (context.text("NUM_STREAMS") or "").upper():
        named = streams in ("AUTO", "NUMA")
        found["NUM_STREAMS"] = streams if named else str(context.number("NUM_STREAMS", 0))
    if is_yes(context, "HINT_BF16"):
        found["INFERENCE_PRECISION_HINT"] = "bf16"
    for key, value in table(context, "PLUGIN_CONFIG", dict[str, bool | int | float | str]).items():
        if isinstance(value, bool):
            value = "YES" if value else "NO"
        found[key] = str(value)
    return found


def _choice(context: Context, key: str, *names: str) -> str:
    text = context.text(key) or ""
    if text.upper() not in ("", *names):
        message = f"parameter {key} must be one of {', '.join(names)}, not {text!r}"
        raise ConfigError(message, f'"{key}"')
    return text.upper()
