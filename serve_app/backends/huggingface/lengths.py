"""The numbers of tokens at which a model stops working, or begins to work in another way."""

import re
from collections.abc import Callable
from typing import Any

import torch

NO_LIMIT = 2**31


def positions(config: Any) -> int:
    """The length that the config states."""
    names = "max_position_embeddings|max_seq_len|max_target_positions"
    return min(_numbers(config, names), default=NO_LIMIT)


def windows(config: Any) -> list[int]:
    """The lengths past which attention no longer sees every token."""
    return _numbers(config, r".*window(_size)?|.*chunk_(size|length)|index_topk")


def rope_switch(config: Any) -> int:
    """The length past which the longest sequence of a batch sets the positions of all."""
    given = getattr(config.get_text_config(), "rope_parameters", None) or {}
    lengths = [NO_LIMIT]
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
        if "dynamic" in rope.get("rope_type", ""):
            lengths.append(positions(config))
        elif rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            lengths.append(rope.get("original_max_position_embeddings") or 0)
    return min(lengths)


def selection(config: Any) -> int:
    """The length past which attention picks among tokens. Padding changes how it breaks a tie."""
    return min(_numbers(config, r"index\w*_topk"), default=NO_LIMIT)


def _numbers(config: Any, pattern: str) -> list[int]:
    text = config.get_text_config()
    names = filter(re.compile(pattern).fullmatch, [*vars(text), *text.attribute_map])
    return [value for name in names if type(value := getattr(text, name, 0)) is int and value > 0]


def table_limit(run: Callable[[int], int]) -> int:
    """The most tokens that the model's table of positions has rows for. RoBERTa skips two.

    `run` gives the model one token that many times, and returns the length of the whole input.
    The lookups are watched, since one that went past the end would leave a GPU unusable.
    """
    with _Lookups() as first:
        shorter = run(6)
    with _Lookups() as second:
        longer = run(8)
    limits = first.limits(shorter) & second.limits(longer) if shorter < longer else set()
    return min(limits, default=NO_LIMIT)


class _Lookups(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._spare_rows: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            indices, table = args[:2]
            # Relative positions have an index for each pair of tokens, and no end.
            if indices.numel() > 1 and indices.numel() in indices.shape:
                self._spare_rows.append(len(table) - 1 - int(indices.max()))
        return func(*args, **kwargs or {})

    def limits(self, length: int) -> set[int]:
        """For a table of positions this is the same at any length."""
        return {length + spare for spare in self._spare_rows}
