"""A parser, the error that it may raise, and inputs to start from."""

from collections.abc import Callable
from typing import NamedTuple


class Target(NamedTuple):
    read: Callable[[bytes], object]
    refusal: type[Exception] | tuple[type[Exception], ...]
    samples: list[bytes]
    """It accepts each."""

    def accepts(self, data):
        """Whatever this raises is a fault."""
        try:
            self.read(data)
        except self.refusal as error:
            assert str(error), "a refusal must say why"
            return False
        return True
