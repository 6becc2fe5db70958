"""Where a model's weights go, and in which precision."""

from typing import Any

import torch

from serve_app.backends.base import Context


def torch_device(context: Context) -> str:
    return "cuda" if context.device.kind != "CPU" and torch.cuda.is_available() else "cpu"


def precision(context: Context) -> Any:
    """Most CPUs are far slower at 16 bits. A GPU gets the precision of the model's files."""
    return torch.float32 if torch_device(context) == "cpu" else "auto"


def load_options(context: Context) -> dict[str, Any]:
    return {"dtype": precision(context), "trust_remote_code": context.options.trust_remote_code}
