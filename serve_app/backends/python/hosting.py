"""Which model is calling, for the functions of the Python API that are not told."""

import contextvars
import sys
from collections.abc import Mapping
from types import FrameType

from serve_app.backends.base import Context
from serve_app.backends.python.errors import TritonModelException
from serve_app.backends.python.importing import CONTEXT
from serve_app.core.errors import RequestError

_on_this_thread: contextvars.ContextVar[Context] = contextvars.ContextVar("model")
_latest: Context | None = None


def set_current_model(context: Context) -> None:
    """Mark this thread as the model's. The threads that the model starts do not inherit that."""
    global _latest
    if not context.calls.shares_process:
        _latest = context
    _on_this_thread.set(context)


def current_model(purpose: str) -> Context:
    """The caller's model: by its thread, else by its stack, else the process's only one."""
    context = _on_this_thread.get(None)
    # Skip this frame, which would hold itself, and so its callers' tensors, in a cycle.
    frame: FrameType | None = sys._getframe(1)
    while context is None and frame is not None:
        context = frame.f_builtins.get(CONTEXT)
        frame = frame.f_back
    context = context or _latest
    if context is None:
        raise TritonModelException(f"{purpose} works only in a model that a server has loaded")
    return context


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(current_model("get_model_dir").version_directory)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return current_model("is_model_ready").calls.is_ready(model_name, str(model_version))


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Load a model. `config` is JSON, and the keys of `files` are like "file:1/model.onnx"."""
    given: dict[str, object] = dict(files or {})
    if config:
        given["config"] = config
    try:
        current_model("load_model").calls.load(model_name, given)
    except RequestError as error:
        raise TritonModelException(str(error)) from None


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    try:
        current_model("unload_model").calls.unload(model_name, unload_dependents)
    except RequestError as error:
        raise TritonModelException(str(error)) from None
