"""The config, as Python models read and complete it."""

import json
from typing import Any, TypeAlias

from serve_app.backends.python import arguments

Json: TypeAlias = dict[str, Any]


def get_input_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _named(entries: list[Json], name: str | bytes) -> Json | None:
    wanted = arguments.text("name", name) if isinstance(name, bytes) else name
    return next((entry for entry in entries if entry["name"] == wanted), None)


class ModelConfig:
    """What `auto_complete_config` is given. It can add to config.pbtxt, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Json = json.loads(model_config)

    def as_dict(self) -> Json:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        max_batch_size = arguments.integer("max_batch_size", max_batch_size, 0, 31)
        given = self._model_config.get("max_batch_size", 0)
        if given > max_batch_size:
            raise _conflict("max_batch_size", given, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise _conflict("the scheduler", scheduler, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Json) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError("a transaction policy has only the key 'decoupled'")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise _conflict(key, policy[key], value)

    def add_input(self, input: Json) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: Json) -> None:
        self._add("output", output, set())

    def _add(self, kind: str, entry: Json, extras: set[str]) -> None:
        needed = {"name", "data_type", "dims"}
        if not needed <= entry.keys() <= needed | extras:
            allowed = f", may have {sorted(extras)}" if extras else ""
            raise ValueError(f"an {kind} needs {sorted(needed)}{allowed} and no more: {entry}")
        entry = entry | {"dims": [arguments.integer("a dim", n, -1, 63) for n in entry["dims"]]}
        entries = self._model_config.setdefault(kind, [])
        given = _named(entries, entry["name"])
        if given is None:
            entries.append(entry)
            return
        for key, value in entry.items():
            if given.get(key, value) not in (value, "TYPE_INVALID", []):
                raise _conflict(f"{key} of {kind} {entry['name']!r}", given[key], value)
        given.update(entry)


def _conflict(what: str, given: object, completed: object) -> ValueError:
    return ValueError(f"{what} is {given} in the config, but {completed} in auto_complete_config")
