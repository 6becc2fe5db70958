"""Manta's inference server, which imports no Ray.

The names below are public; docs/api.md describes them. Every module in this package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.version import __version__ as __version__

if TYPE_CHECKING:
    from serve_app.api.server import Server
    from serve_app.api.values import Request, Result

__all__ = ["Code", "LoadError", "Request", "RequestError", "Result", "Server"]

_API_MODULES = {"Server": "server", "Request": "values", "Result": "values"}


def __getattr__(name: str) -> Any:
    """Import the Python API on first use, since every process of a cluster imports this package."""
    if name not in _API_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api.{_API_MODULES[name]}"), name)
