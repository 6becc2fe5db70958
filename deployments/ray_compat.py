"""What Manta takes from Ray's private and experimental parts. Tests fail if any of it changes."""

import re
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.experimental import internal_kv

ON_HEAD_NODE = {"node:__internal_head__": 0.001}
"""The resources that put an actor there."""

_NAMESPACE = "manta"
# How a driver marks each line that it forwards from another process.
_FORWARDED = re.compile(
    r"(?:\x1b\[\d+m)*\((?P<source>[^()]*?)(?: pid=\d+)?(?:, ip=[^()]*)?\)(?:\x1b\[0m)? "
)


def this_actor() -> ActorHandle[Any]:
    """The Serve replica that is running this code, as a plain actor."""
    actor: ActorHandle[Any] = ray.get_runtime_context().current_actor
    return actor


def replica_named(name: str) -> ActorHandle[Any]:
    """This blocks. Raises ValueError if it is gone."""
    actor: ActorHandle[Any] = ray.get_actor(name, namespace="serve")
    return actor


def call_in(actor: ActorHandle[Any], function: Callable[..., Any], *args: Any) -> Any:
    """Run `function(actor_instance, *args)` on the actor's main loop. Gives an awaitable."""
    return actor.__ray_call__.remote(function, *args)


def begin_deleting(app: str) -> None:
    serve.delete(app, _blocking=False)


def kv_get(key: str) -> bytes | None:
    """From the cluster's key-value store, which outlives any replica."""
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return value


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def kv_delete_prefix(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)


def split_forwarded(line: str) -> tuple[str, str, str] | None:
    """A forwarded line's application, deployment and text. Ray's own processes have neither."""
    found = _FORWARDED.match(line)
    if found is None:
        return None
    kind, *names = found["source"].split(":")
    app, deployment = names if kind == "ServeReplica" and len(names) == 2 else ("", "")
    return app, deployment, line[found.end() :]
