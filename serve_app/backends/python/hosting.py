"""The model that this process runs, for the functions that are not told which one calls them."""

import contextvars
import sys
from collections.abc import Mapping
from types import FrameType

from serve_app.backends.base import Context
from serve_app.backends.python.errors import TritonModelException
from serve_app.backends.python.private_imports import CONTEXT
from serve_app.core.errors import RequestError

_on_this_thread: contextvars.ContextVar[Context] = contextvars.ContextVar("model")
_latest: Context | None = None


def host(context: Context) -> None:
    """Call this on the model's own thread. Threads that it starts must find out otherwise."""
    global _latest
    if not context.calls.shares_process:
        _latest = context
    _on_this_thread.set(context)


def hosted(purpose: str) -> Context:
    context = _on_this_thread.get(None)
    # The caller's. This frame would hold itself, and so its callers' tensors, in a cycle.
    frame: FrameType | None = sys._getframe(1)
    while context is None and frame is not None:
        context, frame = frame.f_builtins.get(CONTEXT), frame.f_back
    context = context or _latest
    if context is None:
        raise TritonModelException(f"{purpose} works only in a model that a server has loaded")
    return context


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(hosted("get_model_dir").version_directory)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return hosted("is_model_ready").calls.is_ready(model_name, str(model_version))


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """`config` is JSON. The keys of `files` are like "file:1/model.onnx"."""
    given: dict[str, object] = {**(files or {}), **({"config": config} if config else {})}
    try:
        hosted("load_model").calls.load(model_name, given)
    except RequestError as error:
        raise TritonModelException(str(error)) from None


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    try:
        hosted("unload_model").calls.unload(model_name, unload_dependents)
    except RequestError as error:
        raise TritonModelException(str(error)) from None
