"""A tokenizer takes hundreds of bytes for each of a text's, so it gets only what the model uses."""

from collections.abc import Callable

from serve_app.core.errors import RequestError

CountTokens = Callable[[str], int]

_SPARE_TOKENS = 128
"""A cut changes the tokens of the word that it falls in, and none this far before it."""
_FIRST_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 6, 64
_ALWAYS_READ = 2**18


def shortened(text: str, tokens: int, count: CountTokens, keeps_end: bool = False) -> str:
    """A part of a text that has the same first, or last, `tokens`. It is all of a short text."""
    length = (tokens + _SPARE_TOKENS) * _FIRST_CHARACTERS_PER_TOKEN
    while 2 * length < len(text):
        part = text[-length:] if keeps_end else text[:length]
        if count(part) > tokens + _SPARE_TOKENS:
            return part
        if length >= _most_characters(tokens):
            raise RequestError(f"a text has too few tokens in {length} characters to be truncated")
        length *= 2
    return text


def shortened_pair(
    pair: tuple[str, str], tokens: int, count: CountTokens, keeps_end: bool
) -> tuple[str, str]:
    """The longer text stays the longer, since that decides how the two are truncated."""
    shorter, longer = sorted(pair, key=len)
    if len(longer) <= 2 * (tokens + _SPARE_TOKENS) * _FIRST_CHARACTERS_PER_TOKEN:
        return pair
    if len(shorter) > (most := _most_characters(tokens)):
        raise RequestError(f"only one text of a pair may have over {most} characters")
    part = shortened(longer, max(tokens, count(shorter)), count, keeps_end)
    return (shorter, part) if pair[0] is shorter else (part, shorter)


def _most_characters(tokens: int) -> int:
    return max(_ALWAYS_READ, tokens * _MOST_CHARACTERS_PER_TOKEN)
