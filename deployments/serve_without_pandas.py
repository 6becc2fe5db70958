"""Importing this module imports Ray Serve, and keeps that from importing pandas.

Serve imports pandas wherever it is installed, to encode a DataFrame that a FastAPI route returns.
Manta has no such route, and each process would pay 43 MB and half a second for it. A model can
still import pandas. Only the driver of `manta serve`, and a Ray of Manta's own, start this way.
"""

import importlib
import sys

if "pandas" not in sys.modules:
    sys.modules["pandas"] = None  # type: ignore[assignment]  # Python's way to refuse an import.
    try:
        importlib.import_module("ray.serve")
    finally:
        del sys.modules["pandas"]
