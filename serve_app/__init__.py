"""Manta's inference server, which imports no Ray.

The names below are public; docs/api.md describes them. Every module in this package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Code", "LoadError", "Request", "RequestError", "Result", "Server"]

if TYPE_CHECKING:
    from serve_app.api.server import Server
    from serve_app.api.values import Request, Result
    from serve_app.errors import Code, LoadError, RequestError

_MODULES = {"Server": "api.server", "Request": "api.values", "Result": "api.values"}


def __getattr__(name: str) -> Any:
    """On first use, since every process of a cluster imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)
