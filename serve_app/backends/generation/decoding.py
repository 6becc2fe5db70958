"""What the Transformers engine asks of its two ways to generate tokens."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass
class Decoding:
    prompt: list[int]
    max_tokens: int
    sampling: dict[str, Any] | None = None
    """The `temperature`, `top_k` and `top_p`, or None for greedy decoding."""
    ignore_eos: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's generation config that the request turns off."""


class Decoder(Protocol):
    def tokens(self, decoding: Decoding) -> AsyncGenerator[tuple[list[int], bool]]:
        """Each step's new tokens, and whether they are the last. Closing this stops the work."""

    def is_ready(self) -> bool: ...

    async def stop(self) -> None: ...


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [token for token in (ends if isinstance(ends, list) else [ends]) if token is not None]
