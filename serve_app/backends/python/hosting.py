"""Which model is calling, for the functions of the Python API that are not told."""

import contextvars
import sys
from collections.abc import Mapping
from types import FrameType

from serve_app.backends.base import Context
from serve_app.backends.python import arguments
from serve_app.backends.python.exceptions import TritonModelException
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
    name = arguments.text("model_name", model_name)
    version = arguments.text("model_version", model_version)
    return current_model("is_model_ready").calls.is_ready(name, version)


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Load a model. `config` is JSON, and the keys of `files` are like "file:1/model.onnx"."""
    name = arguments.text("model_name", model_name)
    if not isinstance(files, Mapping | None):
        raise arguments.wrong("files", "a dict", files)
    given: dict[str, object] = {}
    for path, content in (files or {}).items():
        if not isinstance(content, bytes | bytearray | str):
            raise arguments.wrong("a file's content", "bytes or str", content)
        data = content.encode() if isinstance(content, str) else bytes(content)
        given[arguments.text("a file's name", path)] = data
    if config_text := arguments.text("config", config):
        given["config"] = config_text
    try:
        current_model("load_model").calls.load(name, given)
    except RequestError as error:
        raise TritonModelException(str(error)) from None


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    name = arguments.text("model_name", model_name)
    try:
        current_model("unload_model").calls.unload(name, bool(unload_dependents))
    except RequestError as error:
        raise TritonModelException(str(error)) from None
