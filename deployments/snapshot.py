"""What the repositories and the cluster held when the application was deployed.

A manager that replaces a dead one starts from this. Were it to look again, it would act on files
that have changed since, which nobody asked it to load.
"""

import pickle
from dataclasses import dataclass

from deployments import ray_internals
from deployments.placement import Cluster
from serve_app.errors import LoadError
from serve_app.repository.scan import ModelSource, scan
from serve_app.settings import Settings


@dataclass
class Snapshot:
    models: dict[str, ModelSource | LoadError]
    cluster: Cluster


def take_or_recall(server: str, deployment: str, settings: Settings) -> tuple[Snapshot, bool]:
    """The snapshot, and whether an earlier manager took it. `deployment` is new for each deploy."""
    if saved := ray_internals.kv_get(_prefix(server) + deployment):
        return pickle.loads(saved), True
    snapshot = Snapshot(scan(settings), Cluster.survey())
    forget(server)
    ray_internals.kv_put(_prefix(server) + deployment, pickle.dumps(snapshot))
    return snapshot, False


def forget(server: str) -> None:
    ray_internals.kv_delete_prefix(_prefix(server))


def _prefix(server: str) -> str:
    return f"snapshot/{server}/"
