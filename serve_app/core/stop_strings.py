"""Ending a text that arrives in pieces at the first of some strings."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def feed(self, piece: str, is_last: bool = False) -> str:
        """The text that can go out now. An ending that may be the start of a stop is held back."""
        if self.found:
            return ""
        text = self._held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.found = True
            return text[: min(places)]
        end = len(text)
        for stop in () if is_last else self._stops:
            starts = range(max(0, len(text) - len(stop) + 1), end)
            end = next((start for start in starts if stop.startswith(text[start:])), end)
        self._held = text[end:]
        return text[:end]
