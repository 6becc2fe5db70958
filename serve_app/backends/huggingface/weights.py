"""Refusing a model whose files lack weights, which Transformers would fill with random numbers."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from serve_app.backends.imports import importing
from serve_app.core.errors import LoadError

Missing = list[tuple[Any, set[str]]]
"""Each model that Transformers loaded, and the names of the weights that its files lacked."""


@contextlib.contextmanager
def noting_missing() -> Iterator[Missing]:
    """Load models in here. sentence-transformers has no way to pass Transformers' report on."""
    base, thread = transformers.PreTrainedModel, threading.get_ident()
    missing: Missing = []

    def from_pretrained(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or "output_loading_info" in kwargs:
            return original.__func__(kind, *args, **kwargs)
        model, report = original.__func__(kind, *args, **kwargs, output_loading_info=True)
        missing.append((model, set(report["missing_keys"])))
        return model

    with importing:  # Transformers also patches its own classes while it loads a model.
        original = vars(base)["from_pretrained"]
        base.from_pretrained = classmethod(from_pretrained)
        try:
            yield missing
        finally:
            base.from_pretrained = original


def require_weights(missing: Missing, task: str, run: Callable[[], Any]) -> None:
    """Those that the task never uses, such as a pooler's, may be missing: NaN there is harmless."""
    names = sorted(name for _, lacking in missing for name in lacking)
    if not names:
        return
    expected = torch.as_tensor(run())
    with _poisoned(missing):
        try:
            is_unused = torch.allclose(torch.as_tensor(run()), expected, 1e-3, 1e-3)
        except Exception:  # Some models look for NaN.
            is_unused = False
    if not is_unused:
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
        cause = f"its files lack weights ({listed}), so its answers for {task} would be random"
        raise LoadError(f"{cause}; use a model that was trained for {task}, and saved whole")


@contextlib.contextmanager
def _poisoned(missing: Missing) -> Iterator[None]:
    originals = {}
    for model, lacking in missing:
        kinds = set(map(_of_any_expert, lacking))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if _of_any_expert(name) in kinds and tensor.is_floating_point():
                originals[tensor] = tensor.data
    try:
        for tensor, data in originals.items():
            tensor.data = torch.full_like(data, torch.nan)
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data


def _of_any_expert(name: str) -> str:
    """One input reaches only some experts, so each stands for the others."""
    return re.sub(r"(?<=expert)(s\.|_)\d+", "", name)
