import json
import os
import re
import shutil
import subprocess

import jsonschema
import pytest
import yaml

from serve_app.config.settings import Settings
from tests.support.manifests import (
    K8S,
    OVERLAYS,
    ingress_resources,
    needs_kustomize,
    ray_service,
    render,
    serve_config,
)
from tests.support.repository import ROOT, SHARED

pytestmark = needs_kustomize

SCHEMA = SHARED / "rayservice-v1.schema.json"
COMPONENTS = sorted(f"../../components/{path.name}" for path in (K8S / "components").iterdir())
BUCKET, VOLUME = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
DERIVED = {
    "docs-bucket": BUCKET,
    "docs-volume": VOLUME,
    "everything": yaml.safe_dump({"resources": ["../gpu"], "components": COMPONENTS}),
}
"""Overlays that a user might write."""


@pytest.fixture(scope="module")
def overlays(tmp_path_factory):
    folder = shutil.copytree(K8S, tmp_path_factory.mktemp("copy") / "k8s") / "overlays"
    for name, text in DERIVED.items():
        (folder / name).mkdir()
        (folder / name / "kustomization.yaml").write_text(text)
    return folder


@pytest.fixture(params=[*OVERLAYS, *DERIVED])
def overlay(request, overlays):
    return overlays / request.param


def cluster(overlay):
    return ray_service(overlay)["spec"]["rayClusterConfig"]


def groups(overlay):
    config = cluster(overlay)
    workers = {group["groupName"]: group for group in config["workerGroupSpecs"]}
    assert len(workers) == len(config["workerGroupSpecs"])
    return {"head": config["headGroupSpec"], **workers}


def args(overlay):
    (application,) = serve_config(overlay)["applications"]
    return application["args"]


def pod(group):
    return group["template"]["spec"]


def container(group):
    (only,) = pod(group)["containers"]
    return only


def ports(group):
    return {port["name"]: port["containerPort"] for port in container(group).get("ports", [])}


def env(group):
    return {each["name"]: each["value"] for each in container(group)["env"]}


def volume_at(group, path):
    (name,) = (m["name"] for m in container(group)["volumeMounts"] if m["mountPath"] == path)
    (volume,) = (each for each in pod(group)["volumes"] if each["name"] == name)
    return volume


def size(quantity):
    return int(quantity.removesuffix("Gi")) * 2**30


def closed(schema):
    """Kubernetes drops or refuses a field that a schema does not list; JSON Schema allows it."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.fixture(scope="module")
def faults():
    if not SCHEMA.exists():
        pytest.skip(f"needs KubeRay's schema at {SCHEMA}")
    validator = jsonschema.Draft4Validator(closed(json.loads(SCHEMA.read_text())))
    return lambda service: [f"{e.json_path}: {e.message}" for e in validator.iter_errors(service)]


def test_the_ray_service_fits_kuberays_schema(overlay, faults):
    assert faults(ray_service(overlay)) == []


@pytest.mark.parametrize("change", [{"readynessProbe": {}}, {"image": 1}])
def test_the_schema_finds_a_mistake_deep_inside(faults, change):
    service = ray_service("cpu")
    container(service["spec"]["rayClusterConfig"]["workerGroupSpecs"][1]).update(change)
    (fault,) = faults(service)
    assert next(iter(change)) in fault


@pytest.mark.ray
def test_serve_accepts_the_config(overlay):
    from ray.serve.schema import ServeDeploySchema

    config = serve_config(overlay)
    assert set(config) <= set(ServeDeploySchema.model_fields)
    parsed = ServeDeploySchema.model_validate(config)
    assert parsed.proxy_location == "Disabled"  # The proxy would take port 8000.
    (application,) = parsed.applications
    assert (application.import_path, application.route_prefix) == (
        "deployments.app:build_app",
        None,
    )


def test_manta_accepts_the_args(overlay):
    Settings.model_validate(args(overlay))


@pytest.mark.ray
def test_rays_autoscaler_sees_what_each_group_offers(overlay):
    from ray.autoscaler._private.kuberay import autoscaling_config

    resource = {"metadata": {"name": "manta", "namespace": "default"}, "spec": cluster(overlay)}
    derived = autoscaling_config._derive_autoscaling_config_from_ray_cr(resource)
    types = derived["available_node_types"]
    assert cluster(overlay)["enableInTreeAutoscaling"]
    assert types.pop("headgroup")["resources"]["CPU"] == 0
    for name, found in types.items():
        offers = found["resources"]
        assert offers["CPU"] > 0 and offers["memory"] > 0
        assert offers.get("GPU", 0) == (name == "gpu")
        assert ("ingress" in offers) == (name == "ingress")
        assert (found["min_workers"] == found["max_workers"]) == (name == "ingress")


def test_the_service_reaches_the_ingress_pods_and_no_others(overlay):
    spec, settings, others = ray_service(overlay)["spec"], args(overlay), groups(overlay)
    head, ingress = others.pop("head"), others.pop("ingress")
    expected = {
        "serve": settings["http_port"],
        "serve-grpc": settings["grpc_port"],
        "serve-metrics": settings.get("metrics_port", 8002),
    }
    service = spec["serveService"]["spec"]
    assert "selector" not in service  # KubeRay writes it, and moves it on an upgrade.
    assert {port["name"]: port["port"] for port in service["ports"]} == expected
    assert all(port["targetPort"] == port["name"] for port in service["ports"])
    assert ports(ingress) == expected
    assert not any(expected.keys() & ports(group) for group in others.values())
    # KubeRay takes the Service's ports from the head's, and finds the dashboard by name.
    assert ports(head).items() >= (expected | {"dashboard": 8265}).items()
    assert spec["excludeHeadPodFromServeSvc"]


def test_the_ports_bind_every_interface(overlay):
    addresses = {name: value for name, value in args(overlay).items() if name.endswith("_address")}
    assert addresses.keys() >= {"http_address", "grpc_address"}
    assert set(addresses.values()) == {"0.0.0.0"}


def test_the_ingress_is_pinned_with_room_to_surge_but_not_to_gather(overlay):
    settings, pods = args(overlay), groups(overlay)["ingress"]["minReplicas"]
    ((name, need),) = settings["ingress_options"]["ray_actor_options"]["resources"].items()
    per_pod = ingress_resources(overlay)[name] // need
    assert settings["ingress_replicas"] >= pods
    assert per_pod < settings["ingress_replicas"] <= per_pod * pods / 2


def test_models_stay_off_the_head(overlay):
    selector = args(overlay)["model_defaults"]["ray_actor_options"]["label_selector"]
    ((key, value),) = selector.items()
    assert value.startswith("!")
    barred = [n for n, g in groups(overlay).items() if g.get("labels", {}).get(key) == value[1:]]
    assert barred == ["head"]


def test_only_the_ingress_pods_readiness_depends_on_manta(overlay):
    ray = {"path": "/api/healthz", "port": 52365}
    for name, group in groups(overlay).items():
        ready = {"path": "/-/healthz", "port": "serve"} if name == "ingress" else ray
        assert container(group)["readinessProbe"]["httpGet"] == ready
        assert container(group)["livenessProbe"]["httpGet"] == ray


def test_each_wait_of_a_stop_covers_the_one_within_it(overlay):
    settings = args(overlay)
    drain, finish = settings["ingress_drain_secs"], settings["exit_timeout_secs"]
    probe = container(groups(overlay)["ingress"])["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] + probe["timeoutSeconds"] < drain
    for group in groups(overlay).values():
        ray = int(env(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain + finish + 5 < ray < pod(group)["terminationGracePeriodSeconds"]
    delay = ray_service(overlay)["spec"]["rayClusterDeletionDelaySeconds"]
    assert settings["grpc_max_connection_age"] / 1000 + finish < delay


def test_every_container_is_unprivileged(overlay):
    others = [each["spec"] for each in render(overlay) if each["kind"] == "Deployment"]
    contexts = [cluster(overlay)["autoscalerOptions"]["securityContext"]]
    for group in [*groups(overlay).values(), *others]:
        user = pod(group)["securityContext"]
        assert user["runAsNonRoot"] and user["runAsUser"] > 0
        assert user["seccompProfile"] == {"type": "RuntimeDefault"}
        contexts.append(container(group)["securityContext"])
    for context in contexts:
        assert context["allowPrivilegeEscalation"] is False
        assert context["capabilities"] == {"drop": ["ALL"]}


def test_ray_needs_its_token(overlay):
    assert cluster(overlay)["authOptions"] == {"mode": "token"}


def test_the_object_store_fits_in_shared_memory(overlay):
    for group in groups(overlay).values():
        shm = volume_at(group, "/dev/shm")["emptyDir"]
        assert shm["medium"] == "Memory"
        store = int(group["rayStartParams"]["object-store-memory"])
        limit = container(group)["resources"]["limits"]["memory"]
        assert store < size(shm["sizeLimit"]) < size(limit)


def test_every_pod_has_the_same_image_environment_and_files(overlay):
    head, *workers = groups(overlay).values()
    for worker in workers:
        for key in ("image", "env", "envFrom", "volumeMounts"):
            assert container(worker)[key] == container(head)[key]
    assert "emptyDir" in volume_at(head, "/tmp")


def test_ray_is_tuned_as_under_make_run_but_not_kept_on_loopback(overlay):
    command = ["make", "--silent", "--file=Makefile", "--file=-", "environment"]
    rule, bare = "environment: ; @env", {"PATH": os.environ["PATH"]}
    lines = subprocess.check_output(command, input=rule, cwd=ROOT, env=bare, text=True).splitlines()
    tuned = dict(line.split("=", 1) for line in lines if line.startswith("RAY_"))
    loopback, in_pods = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", env(groups(overlay)["head"])
    del tuned[loopback]
    assert tuned and in_pods.items() >= tuned.items()
    assert loopback not in in_pods


def test_only_the_gpu_overlay_waits_for_gpus():
    assert list(groups("cpu")) == ["head", "ingress", "cpu"]
    assert list(groups("gpu")) == ["head", "ingress", "cpu", "gpu"]
    assert "wait_for_gpus" not in args("cpu")
    assert args("gpu") == args("cpu") | {"wait_for_gpus": True}


def test_an_overlay_changes_one_setting_and_keeps_the_rest(overlays):
    mine = overlays / "docs-bucket"
    assert args(mine) == args("gpu") | {"model_repository": "s3://my-bucket/models"}
    assert container(groups(mine)["gpu"])["image"] == "my-team/manta:v1"
    assert groups(mine)["gpu"]["maxReplicas"] == 16


def test_the_model_volume_reaches_every_pod(overlays):
    overlay = overlays / "everything"
    for group in groups(overlay).values():
        volume = volume_at(group, args(overlay)["model_repository"])
        assert volume["persistentVolumeClaim"]["claimName"] == "manta-models"


def test_fault_tolerance_is_optional_and_finds_its_redis(overlays):
    assert "gcsFaultToleranceOptions" not in cluster("gpu")
    objects = {each["kind"]: each for each in render(overlays / "everything")}
    service, redis = objects["Service"], objects["Deployment"]["spec"]
    (port,) = service["spec"]["ports"]
    (password,) = container(redis)["env"]
    assert cluster(overlays / "everything")["gcsFaultToleranceOptions"] == {
        "redisAddress": f"{service['metadata']['name']}:{port['port']}",
        "redisPassword": {"valueFrom": password["valueFrom"]},
    }
    assert port["targetPort"] in ports(redis)
    assert service["spec"]["selector"] == redis["template"]["metadata"]["labels"]
