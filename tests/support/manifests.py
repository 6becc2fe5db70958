"""The Kubernetes manifests, and what KubeRay does with them."""

import functools
import shutil
import subprocess

import pytest
import yaml

from tests.support.repository import ROOT

K8S = ROOT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())

needs_kustomize = pytest.mark.skipif(
    not shutil.which("kustomize"), reason="needs kustomize on PATH"
)


@functools.cache
def _build(folder):
    done = subprocess.run(["kustomize", "build", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(overlay):
    """The objects of an overlay, given by name or as an absolute path."""
    return list(yaml.safe_load_all(_build(K8S / "overlays" / overlay)))


def ray_service(overlay):
    (found,) = (each for each in render(overlay) if each["kind"] == "RayService")
    return found


def serve_config(overlay):
    """What KubeRay PUTs, as JSON, to /api/serve/applications/ on the dashboard."""
    return yaml.safe_load(ray_service(overlay)["spec"]["serveConfigV2"])


def start_flags(overlay, group):
    """The flags of `ray start` that KubeRay makes of a group's parameters and labels."""
    cluster = ray_service(overlay)["spec"]["rayClusterConfig"]
    groups = {each["groupName"]: each for each in cluster["workerGroupSpecs"]}
    spec = (groups | {"head": cluster["headGroupSpec"]})[group]
    flags = [f"--{name}={value}" for name, value in spec["rayStartParams"].items()]
    if labels := spec.get("labels"):
        flags.append("--labels=" + ",".join(f"{name}={value}" for name, value in labels.items()))
    return flags


def probe_urls(overlay, group):
    """What the kubelet asks on a pod of this worker group, by the kind of probe."""
    groups = ray_service(overlay)["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    (spec,) = (each["template"]["spec"] for each in groups if each["groupName"] == group)
    (container,) = spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
    asked = {kind: container[f"{kind}Probe"]["httpGet"] for kind in ("readiness", "liveness")}
    return {kind: (ports.get(x["port"], x["port"]), x["path"]) for kind, x in asked.items()}


def ingress_resources(overlay):
    """The custom resources of an ingress pod. Without them, a node gets no ingress."""
    groups = ray_service(overlay)["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    (group,) = (each for each in groups if each["groupName"] == "ingress")
    return {name: float(amount) for name, amount in group["resources"].items()}


def readiness_probe(port):
    """The Serve half of the probe that KubeRay gives a worker that declares none.

    The other half, joined to it with &&, asks Ray's agent about the raylet.
    """
    check = f"wget --tries 1 -T 10 -q -O- http://localhost:{port}/-/healthz | grep success"
    return ["bash", "-c", check]
