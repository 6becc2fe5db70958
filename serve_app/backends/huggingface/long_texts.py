"""A tokenizer takes hundreds of bytes for each of a text's, so it gets only what the model uses."""

from collections.abc import Callable

from serve_app.core.errors import RequestError

CountTokens = Callable[[str], int]

_SPARE_TOKENS = 128
"""A cut changes the tokens of the word that it falls in, and none this far before it."""
_SHORT_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 12, 64
_ALWAYS_READ = 2**18


def shortened(text: str, tokens: int, count: CountTokens, keeps_end: bool = False) -> str:
    """A part of a text that has the same first, or last, `tokens`. It is all of a short text."""
    return text if _is_short(text, tokens) else _part(text, tokens, count, keeps_end)


def shortened_pair(
    pair: tuple[str, str], tokens: int, count: CountTokens, keeps_end: bool
) -> tuple[str, str]:
    """Truncating a pair costs the product of the two lengths, so both are cut.

    The one with more tokens keeps more, since that decides which of them gets an odd token.
    """
    shorter, longer = sorted(pair, key=len)
    if _is_short(longer, tokens) and len(shorter) <= 2 * (tokens + _SPARE_TOKENS):
        return pair
    if len(shorter) > (most := _most_characters(tokens)):
        raise RequestError(f"only one text of a pair may have over {most} characters")
    enough = max(tokens, count(shorter))
    first, second = (_part(text, enough, count, keeps_end) for text in pair)
    if count(first) > count(second):
        second = _part(second, tokens, count, keeps_end)
        return _part(first, max(tokens, count(second)), count, keeps_end), second
    first = _part(first, tokens, count, keeps_end)
    return first, _part(second, max(tokens, count(first)), count, keeps_end)


def _is_short(text: str, tokens: int) -> bool:
    return len(text) <= (tokens + _SPARE_TOKENS) * _SHORT_CHARACTERS_PER_TOKEN


def _part(text: str, tokens: int, count: CountTokens, keeps_end: bool) -> str:
    length = 2 * (tokens + _SPARE_TOKENS)
    while length < len(text):
        part = text[-length:] if keeps_end else text[:length]
        if count(part) > tokens + _SPARE_TOKENS:
            return part
        if length >= _most_characters(tokens):
            raise RequestError(f"a text has too few tokens in {length} characters to be truncated")
        length *= 2
    return text


def _most_characters(tokens: int) -> int:
    return max(_ALWAYS_READ, tokens * _MOST_CHARACTERS_PER_TOKEN)
