"""The model that this process runs, for the functions that are not told which one calls them."""

import contextvars

from serve_app.backends.base import Context
from serve_app.backends.python.errors import TritonModelException

_on_this_thread: contextvars.ContextVar[Context] = contextvars.ContextVar("model")
_latest: Context | None = None


def host(context: Context) -> None:
    """Call this on the model's own thread. Threads that the model starts get the latest one."""
    global _latest
    _latest = context
    _on_this_thread.set(context)


def hosted(purpose: str) -> Context:
    context = _on_this_thread.get(_latest)
    if context is None:
        raise TritonModelException(f"{purpose} works only in a model that a server has loaded")
    return context


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(hosted("get_model_dir").version_directory)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return hosted("is_model_ready").calls.is_ready(model_name, str(model_version))


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    raise TritonModelException(f"cannot load {model_name!r}: Manta loads models only at start-up")


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    raise TritonModelException(f"cannot unload {model_name!r}: Manta keeps its models loaded")
