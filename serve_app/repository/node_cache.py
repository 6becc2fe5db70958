"""This node's copies of the models whose files are on no disk."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path


def fetch(
    cache: Path,
    location: str,
    listing: Mapping[str, tuple[int, str]],
    download: Callable[[str, Path], None],
) -> Path:
    """A folder with the listed files, named as the last part of `location`."""
    digest = hashlib.sha256(repr((location, sorted(listing.items()))).encode()).hexdigest()[:16]
    folder = cache / digest / location.rpartition("/")[2]
    for relative in listing:
        target = folder / relative
        (target if relative.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
        if not target.exists():
            download(relative, target)
    return folder
