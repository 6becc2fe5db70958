import dataclasses

import pytest

from deployments.discovery.control_protocol import Member, ReplicaClaim
from deployments.manager.gpu_claims import claim, note_gpus_in_use
from deployments.manager.pool import Pool
from serve_app.backends.base import Device
from serve_app.control.placement import ClusterResources, DeploymentSpec, ReplicaSpec
from serve_app.core.errors import RequestError


def spec(num_gpus, *visible):
    replicas = tuple(ReplicaSpec(Device("GPU", ()), each) for each in visible)
    return DeploymentSpec(replicas, num_gpus, len(replicas), "node")


def held(index, gpus):
    return ReplicaClaim(index, gpus, None, 1)


def member(app, from_ray, claimed=None, **more):
    return Member("id", app, 7, "host", "node", 1, list(from_ray), claimed, **more)


def cluster(specs, *members):
    found = ClusterResources([{"GPU": 3}], list("012"))
    versions = [Pool(app, {app: it}, None) for app, it in specs.items()]
    note_gpus_in_use(found, versions, list(members))
    return found


def test_a_replacement_takes_the_place_of_the_dead_whatever_its_rank():
    shared = spec(0.01, "0", "1", "2")
    alive = [member("a", "0", held(n, (str(n),))) for n in (0, 2)]
    stopping = member("a", "0", held(1, ("1",)), has_loaded=True)
    for siblings in (alive, [*alive, stopping]):
        found = claim(member("a", "0"), shared, siblings, cluster({"a": shared}, *siblings))
        assert (found.index, found.gpus) == (1, ("1",))


@pytest.mark.parametrize(("pinned", "gets"), [("0", "1"), ("1", "0"), ("0,1", "2")])
def test_a_whole_gpu_is_one_that_nothing_shares(pinned, gets):
    """Ray has booked the share on GPU 0, and so offers GPU 1."""
    sharer = member("a", "0", held(0, tuple(pinned.split(","))))
    found = cluster({"a": spec(0.01, pinned)}, sharer)
    assert claim(member("b", "1"), spec(1, None), [], found).gpus == (gets,)


def test_with_none_unused_the_error_names_the_models():
    found = cluster({"a": spec(0.01, "0", "1", "2")})
    with pytest.raises(RequestError, match="0 are unused; the shared ones run a"):
        claim(member("b", "1"), spec(1, None), [], found)


def test_a_pools_share_avoids_a_gpu_that_is_taken():
    found = cluster({"b": spec(1, None)}, member("b", "1", held(0, ("0",))))
    assert claim(member("pool", "0"), spec(0.5, None), [], found).gpus == ("1",)


def test_on_another_node_rays_choice_holds():
    elsewhere = dataclasses.replace(member("a", "2"), node="other")
    assert claim(elsewhere, spec(0.01, "0"), [], cluster({})).gpus == ("2",)
