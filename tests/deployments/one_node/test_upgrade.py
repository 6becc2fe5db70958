"""This release, on a cluster where release 0.1.0 ran and was not removed."""

import pickle

import numpy as np
import pytest
from ray import serve
from ray.experimental import internal_kv

from tests.support import cluster
from tests.support.client import PROTOCOLS, free_ports, until
from tests.support.telemetry import statistics

NAMESPACE = "manta"


def pickled_instance(module, name):
    the_class = pickle.GLOBAL + f"{module}\n{name}\n".encode()
    return the_class + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.STOP


OLD_STATE = {
    "manager": pickled_instance("serve_app.links.opening", "Address"),
    "state": pickled_instance("deployments.runs", "Run"),
    "figures": pickled_instance("serve_app.telemetry.ledger", "Ledger"),
}
"""Under the keys of 0.1.0, pickles of classes that it had and this release has not."""


def test_it_starts_cleanly_serves_and_removes_what_the_old_release_left(repo):
    @serve.deployment(name="m", ray_actor_options={"num_cpus": 0})
    def old_model():
        return "old"

    ports = free_ports()
    app = f"manta-{ports['http_port']}"
    for name, pickled in OLD_STATE.items():
        with pytest.raises(ModuleNotFoundError):
            pickle.loads(pickled)
        internal_kv._internal_kv_put(f"{app}\n0.1.0\n{name}", pickled, namespace=NAMESPACE)
    left_over = f"{app}~m~1~0ld0ld"
    serve.run(old_model.bind(), name=left_over, route_prefix=None)

    repo.constant("m", 7, "instance_group { kind: KIND_CPU }")
    with cluster.Deployed(repo, ports=ports) as server:
        assert server.app == app and server.client.is_ready()
        until(lambda: left_over not in cluster.model_apps(app))
        for protocol in PROTOCOLS:
            assert server.client.infer("m", {"X": np.int32([1])}, protocol)["Y"] == 7
        assert statistics(server.client, "m")["inference_count"] == 2
        assert len(cluster.model_apps(app)) == 1
        assert not any(word in server.output for word in ("WARNING", "ERROR", "Traceback"))
    assert not internal_kv._internal_kv_list(f"{app}\n", namespace=NAMESPACE)
