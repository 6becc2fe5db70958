"""Copies of a model that share its weights, since some models change themselves as they run.

Dynamic RoPE keeps the frequencies of the longest input so far, BigBird gives up its sparse
attention after one short input, and RecurrentGemma keeps a request's state in its layers.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

_SMALL_BUFFER = 4096
"""Up to this many values, a buffer is copied. LongRoPE overwrites its frequencies in place."""


def fresh_copy(model: Any) -> Any:
    return _copied(model, {})


def settled(model: Any, run: Callable[[Any], object]) -> Any:
    """What to make copies of. RWKV rescales its weights in its first run, and notes that it has."""
    versions = [weights._version for weights in model.parameters()]
    trial = fresh_copy(model)
    run(trial)
    return model if versions == [weights._version for weights in model.parameters()] else trial


def _copied(module: Any, memo: dict[int, Any]) -> Any:
    if id(module) in memo:
        return memo[id(module)]
    twin = memo[id(module)] = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        if isinstance(value, dict):
            value = value.copy()
        elif isinstance(value, transformers.PreTrainedConfig):
            value = copy.deepcopy(value, memo)
        state[name] = value
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copied(child, memo)
    for name, buffer in module._buffers.items():
        if isinstance(buffer, torch.Tensor) and buffer.numel() <= _SMALL_BUFFER:
            twin._buffers[name] = buffer.clone()
    return twin
