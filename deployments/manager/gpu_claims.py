"""Which instances and GPUs a starting replica gets. It does no I/O.

On one node Manta puts shared replicas on GPUs as Triton would, while Ray books all their fractions
on its first GPU. So Ray's choice for a replica of another kind may be in use after all.
"""

from collections import Counter
from collections.abc import Iterable

from deployments.discovery.control_protocol import Member, ReplicaClaim
from deployments.manager.pool import Pool
from serve_app.control.placement import ClusterResources, DeploymentSpec
from serve_app.core.errors import RequestError


def note_gpus_in_use(
    cluster: ClusterResources, pools: Iterable[Pool], members: list[Member]
) -> None:
    """Fill in which GPUs the pools have to themselves, and which they share."""
    claims: dict[str, list[Member]] = {}
    for member in members:
        claims.setdefault(member.app, []).append(member)
    for pool in (each for each in pools if not each.stopping):
        for app, spec in pool.apps.items():
            cluster.gpus_promised += spec.num_gpus * spec.min_replicas
            gpus = {gpu for each in claims.get(app, ()) if each.claim for gpu in each.claim.gpus}
            if spec.num_gpus >= 1:
                cluster.taken |= gpus
                continue
            for replica in spec.replica_specs:  # Also those that are not running now.
                gpus.update(replica.visible_gpus.split(",") if replica.visible_gpus else ())
            for gpu in gpus:
                cluster.sharers.setdefault(gpu, set()).add(pool.label)
            cluster.booked.update(gpu for each in claims.get(app, ()) for gpu in each.gpus)


def claim(
    member: Member, spec: DeploymentSpec, siblings: list[Member], cluster: ClusterResources
) -> ReplicaClaim:
    """The first `ReplicaSpec` that no sibling runs. Serve's rank can be any for a replacement."""
    staying = (each for each in siblings if each.replica or not each.has_loaded)
    runners = Counter(each.claim.index for each in staying if each.claim)
    index = min(range(len(spec.replica_specs)), key=runners.__getitem__)
    replica, neighbours = spec.replica_specs[index], spec.min_replicas if spec.node else 1
    gpus = _gpus_for(member, spec, replica.visible_gpus, cluster)
    return ReplicaClaim(index, tuple(gpus), replica.device, neighbours)


def _gpus_for(
    member: Member, spec: DeploymentSpec, pinned: str | None, cluster: ClusterResources
) -> list[str]:
    if not cluster.gpu_names or member.node != spec.node:
        return member.gpus
    if pinned is not None:
        return pinned.split(",") if pinned else []
    free = cluster.unused_gpus if spec.num_gpus >= 1 else cluster.untaken_gpus
    if len(free) < len(member.gpus):
        raise RequestError(cluster.why_no_gpus(len(member.gpus)))
    # Ray gives no other application a whole GPU that it has booked for this server.
    ours = [*member.gpus, *sorted(cluster.booked), *cluster.gpu_names]
    return sorted(free, key=ours.index)[: len(member.gpus)]
