"""The overlays against a real API server. No controller or kubelet runs, so no pod starts."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import trustme

from tests.support.client import free_port, until
from tests.support.manifests import K8S, OVERLAYS, needs_kustomize, ray_service, render
from tests.support.processes import Command
from tests.support.repository import SHARED

PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
SCHEMA = SHARED / "rayservice-v1.schema.json"
KUBERAY_CRD = os.environ.get("KUBERAY_CRD")
"""The path of KubeRay's ray.io_rayservices.yaml. Without it, one is made from the schema."""

pytestmark = [
    pytest.mark.slow,
    needs_kustomize,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs {PROGRAMS} on PATH"),
    pytest.mark.skipif(not (KUBERAY_CRD or SCHEMA.exists()), reason="needs KUBERAY_CRD"),
]


def definition(group, kind, schema):
    plural = f"{kind.lower()}s"
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": spec | {"versions": [version]},
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, (store, peer, port) = tmp_path_factory.mktemp("kube"), (free_port() for _ in range(3))
    trustme.CA().private_key_pem.write_to_path(folder / "key")
    (folder / "tokens").write_text("secret,admin,1,system:masters")
    store, peer = (f"http://127.0.0.1:{each}" for each in (store, peer))

    def run(*arguments, given=None):
        server = [
            f"--server=https://127.0.0.1:{port}",
            "--token=secret",
            "--insecure-skip-tls-verify",
        ]
        command = [
            "kubectl",
            *server,
            f"--cache-dir={folder}/cache",
            "--kubeconfig=/dev/null",
            *arguments,
        ]
        text = given if isinstance(given, str) else json.dumps(given)
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        stack.enter_context(
            Command("etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls={peer}", *urls)
        )
        flags = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "service-account-key-file": folder / "key",
            "service-account-signing-key-file": folder / "key",
            "service-account-issuer": "https://127.0.0.1",
            "service-cluster-ip-range": "198.18.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
        }
        server = stack.enter_context(
            Command("kube-apiserver", *(f"--{k}={v}" for k, v in flags.items()))
        )
        until(
            lambda: server.process.poll() is not None or run("get", "ns", "default").returncode == 0
        )
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        kuberay = (
            Path(KUBERAY_CRD).read_text()
            if KUBERAY_CRD
            else definition("ray.io", "RayService", json.loads(SCHEMA.read_text()))
        )
        for each in (kuberay, definition("monitoring.coreos.com", "PodMonitor", anything)):
            created = run("create", "-f", "-", given=each)
            assert created.returncode == 0, created.stderr
        until(lambda: run("get", "rayservices,podmonitors").returncode == 0, 60)
        run("label", "ns", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield run


def apply(kubectl, objects):
    given = {"apiVersion": "v1", "kind": "List", "items": objects}
    done = kubectl(
        "apply", "--server-side", "--validate=strict", "--dry-run=server", "-f", "-", given=given
    )
    return done.stderr if done.returncode or "Warning" in done.stderr else ""


def what_kuberay_makes(service):
    """The pods and the Service, which Kubernetes checks far more closely than the CRD's schema."""
    cluster = service["spec"]["rayClusterConfig"]
    for number, group in enumerate([cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]):
        metadata = group["template"].get("metadata", {}) | {"name": f"pod-{number}"}
        yield group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    made = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "serve"}}
    yield service["spec"]["serveService"] | made


@pytest.mark.parametrize("with_components", [False, True])
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_object_passes_strict_validation(kubectl, overlay, with_components, tmp_path):
    if with_components:
        (folder := shutil.copytree(K8S, tmp_path / "k8s") / "overlays/all").mkdir()
        components = [f"../../components/{path.name}" for path in (K8S / "components").iterdir()]
        own = {"resources": [f"../{overlay}"], "components": components}
        (folder / "kustomization.yaml").write_text(json.dumps(own))
        overlay = folder
    assert apply(kubectl, [*render(overlay), *what_kuberay_makes(ray_service(overlay))]) == ""


def test_a_mistake_is_refused(kubectl):
    service = ray_service("cpu")
    head = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    head["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/a"}]
    assert "absent" in apply(kubectl, list(what_kuberay_makes(service)))
    head["containerz"] = []
    assert "containerz" in apply(kubectl, [service])
