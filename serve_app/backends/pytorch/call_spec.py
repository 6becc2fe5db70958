"""The names by which a config can address the tensors of an exported call."""

import dataclasses
import re
from typing import Any

from torch.utils import _pytree as pytree

from serve_app.backends.pytorch.program import positions
from serve_app.config.model_config import ConfigError

_PATH = re.compile(r"(ARGS|KWARGS|RESULT)(\[.*)?")


def leaf_names(spec: Any, kind: str) -> list[list[str]]:
    """For each leaf, its path as Triton writes it, and then its key if it is in a dict."""
    tree = pytree.tree_unflatten(range(spec.num_leaves), spec)
    roots = zip(("ARGS", "KWARGS"), tree, strict=True) if kind == "input" else [("RESULT", tree)]
    leaves = []
    for root, branch in roots:
        for path, _ in pytree.tree_flatten_with_path(branch)[0]:
            steps: Any = path  # Each holds an index, a key or an attribute's name.
            keys = [dataclasses.astuple(step)[0] for step in steps]
            last = [key for key in keys[-1:] if isinstance(key, str)]
            leaves.append([root + "".join(f"[{key}]" for key in keys), *last])
    return leaves


def find(names: list[str], leaves: list[list[str]], kind: str) -> dict[str, int]:
    """The leaf of each name: by what it is called, or else by index or order as in TorchScript."""
    known = [[*leaf, f"{kind.upper()}__{i}"] for i, leaf in enumerate(leaves)]
    matches = {name: [i for i, leaf in enumerate(known) if name in leaf] for name in names}
    found = {name: match[0] for name, match in matches.items() if len(match) == 1}
    if len(found) < len(names) and not any(_PATH.fullmatch(name) for name in names):
        ordered = positions(names)
        if found.items() <= ordered.items():  # A name that the model knows is never overruled.
            found = ordered
    taken = set(found.values())
    complete = kind == "output" or len(taken) == len(names) == len(leaves)
    if len(found) < len(names) or max(taken) >= len(leaves) or not complete:
        theirs = [leaf[0] for leaf in leaves]
        raise ConfigError(f"the {kind}s {names} do not match the model's, {theirs}", kind)
    return found
