"""Choosing an engine's optimization profile for a batch."""

from collections.abc import Sequence
from typing import NamedTuple

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import RequestError
from serve_app.core.tensors import Array


class Range(NamedTuple):
    least: Sequence[int]
    best: Sequence[int]
    most: Sequence[int]
    of_values: bool = False
    """For a shape tensor, a profile bounds the values and not the shape."""

    def measure(self, array: Array) -> list[int]:
        return array.ravel().tolist() if self.of_values else list(array.shape)

    def holds(self, array: Array) -> bool:
        sizes = self.measure(array)
        return len(sizes) == len(self.least) and all(
            low <= size <= high
            for low, size, high in zip(self.least, sizes, self.most, strict=True)
        )

    def distance(self, array: Array) -> int:
        return sum(abs(a - b) for a, b in zip(self.measure(array), self.best, strict=True))


Profile = dict[str, Range]


class OutOfRange(RequestError):
    """No profile takes these inputs."""


def wanted_profiles(config: ModelConfig, count: int) -> list[int]:
    """The profiles of all instance groups, which share a queue. A group with none means 0."""
    indices = {int(name) for group in config.instance_group for name in group.profile or ["0"]}
    if max(indices, default=0) >= count:
        message = f"the engine has no profile {max(indices)}; its last is {count - 1}"
        raise ConfigError(message, "instance_group", "profile")
    return sorted(indices) or [0]


def largest_batch(profiles: dict[int, Profile]) -> int:
    def rows(bounds: Range) -> int:
        return 0 if bounds.of_values or not bounds.most else bounds.most[0]

    return max(min(map(rows, profile.values()), default=0) for profile in profiles.values())


def choose(profiles: dict[int, Profile], inputs: dict[str, Array]) -> int:
    """Of the profiles that take the inputs, the one that was tuned for the nearest shapes."""
    distances, misses = {}, []
    for index, profile in profiles.items():
        misfits = [name for name, array in inputs.items() if not profile[name].holds(array)]
        if not misfits:
            distances[index] = sum(profile[n].distance(array) for n, array in inputs.items())
            continue
        name = misfits[0]
        bounds = profile[name]
        misses.append(
            f"input {name!r} has {'values' if bounds.of_values else 'shape'} "
            f"{bounds.measure(inputs[name])}, but profile {index} takes "
            f"{list(bounds.least)} to {list(bounds.most)}"
        )
    if not distances:
        raise OutOfRange("; ".join(misses))
    return min(distances, key=distances.__getitem__)
