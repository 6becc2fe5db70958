"""The logging and trace extensions. An empty change only reads."""

from typing import Any

from serve_app.config.live_settings import log_change, trace_change
from serve_app.protocol.grpc_infer import read_parameters
from serve_app.routing.data_plane import DataPlane

_LOG_PARAMETER = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def log_settings(plane: DataPlane, given: dict[str, Any]) -> dict[str, Any]:
    if given:
        await plane.monitoring.change(log_change(given))
    return plane.tracer.live.log_settings()


async def trace_settings(plane: DataPlane, model: str, given: dict[str, Any]) -> dict[str, Any]:
    """Change and read a model's trace settings, or the server's. Triton gives them as strings."""
    if model:
        plane.versions(model)
    if given:
        await plane.monitoring.change(trace_change(given, model))
    file = plane.tracer.live.settings.traces.file
    fixed = {"trace_file": file, "trace_mode": "triton" if file else "opentelemetry"}
    settings = fixed | plane.tracer.settings(model)
    return {name: it if isinstance(it, list) else str(it) for name, it in settings.items()}


def log_from_grpc(message: Any) -> dict[str, Any]:
    return {name: it for name, it in read_parameters(message.settings).items() if it is not None}


def log_to_grpc(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: {_LOG_PARAMETER[type(value)]: value} for name, value in settings.items()}


def trace_from_grpc(message: Any) -> dict[str, Any]:
    given = {name: list(each.value) for name, each in message.settings.items()}
    return {name: (it[0] if len(it) == 1 else it or None) for name, it in given.items()}


def trace_to_grpc(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: {"value": it if isinstance(it, list) else [it]} for name, it in settings.items()}
