import pytest

from serve_app.config.settings import Settings
from serve_app.control.placement import ClusterResources, place
from serve_app.core.errors import LoadError
from serve_app.repository.source import read_model
from serve_app.storage.folder import LocalFolder


def one_node(*gpus, **more):
    return ClusterResources([{"CPU": 2, "GPU": len(gpus)}], list(gpus), **more)


def two_nodes():
    return ClusterResources([{"CPU": 2}, {"GPU": 4}], [])


@pytest.fixture
def placed(repo):
    """Each pool's GPU share, and its replicas as (kind, threads, visible GPUs)."""

    def pools(groups, cluster, options="", file="model.py", **settings):
        settings = Settings(model_repository=repo.path, **settings)
        folder = repo.add(
            "m", f"instance_group [{groups}]", {f"1/{file}": "", "serve.yaml": options}
        )
        source = pools.source = read_model(LocalFolder(str(folder)), settings)
        return [
            (
                pool.num_gpus,
                [
                    (s.device.kind, len(s.device.instances), s.visible_gpus)
                    for s in pool.replica_specs
                ],
            )
            for pool in place(source, cluster, settings)
        ]

    return pools


def test_a_python_model_has_a_replica_for_each_instance(placed):
    groups = "{ kind: KIND_CPU count: 2 }, { count: 1 }, { passive: true }"
    assert placed(groups, one_node()) == [(0, [("CPU", 1, None)] * 3)]


def test_other_backends_have_a_thread_for_each(placed):
    assert placed("", one_node(), file="model.onnx") == [(0, [("CPU", 2, None)])]
    assert placed("{ count: 3 }, { gpus: 1 }", one_node("4", "6"), file="model.onnx") == [
        (0.01, [("GPU", 3, "4"), ("GPU", 4, "6")])
    ]


def test_on_one_node_a_group_uses_every_gpu_that_is_not_taken(placed):
    pools = placed("{ kind: KIND_GPU count: 2 }", one_node("0", "1", "2", taken={"1"}))
    assert pools == [(0.01, [("GPU", 1, "0"), ("GPU", 1, "2")] * 2)]
    assert placed.source.config.instance_group[0].gpus == [0, 2]


def test_on_several_nodes_ray_chooses(placed):
    assert placed("{ count: 2 }", two_nodes()) == [(0.01, [("GPU", 1, None)] * 2)]
    assert placed("{ gpus: [0, 3] }", two_nodes()) == [(0.01, [("GPU", 1, None)] * 2)]
    assert "only their number counts" in placed.source.warnings[0]


def test_cpu_and_gpu_groups_are_separate_deployments(placed):
    assert placed("{ kind: KIND_CPU }, { kind: KIND_MODEL }", one_node("0", "1")) == [
        (0, [("CPU", 1, None)]),
        (0.01, [("MODEL", 1, "0,1")]),
    ]


def test_serve_yaml_sets_replicas_and_whole_gpus(placed):
    options = "{num_replicas: 2, ray_actor_options: {num_gpus: 2}}"
    assert placed("", one_node(*"0123"), options) == [(2, [("GPU", 1, None)] * 2)]


@pytest.mark.parametrize(
    ("groups", "cluster", "options", "settings"),
    [
        ("{ kind: KIND_GPU gpus: 0 }", one_node(), "", {"force_cpu": True}),
        ("{ gpus: 5 }", one_node("0"), "", {}),
        ("", one_node("0"), "ray_actor_options: {num_gpus: 0}", {}),
    ],
)
def test_ways_to_the_cpu(placed, groups, cluster, options, settings):
    assert placed(groups, cluster, options, **settings) == [(0, [("CPU", 1, None)])]


@pytest.mark.parametrize(
    ("groups", "cluster", "gpus", "says"),
    [
        ("{ kind: KIND_GPU }", one_node(), "null", "the cluster has no GPU"),
        ("", one_node(), 1, "the cluster has no GPU"),
        ("{ kind: KIND_GPU gpus: 1 }", one_node("0"), "null", "asks for GPU 1"),
        ("{ kind: KIND_GPU }", one_node("0"), 0, "num_gpus is 0"),
        ("{ kind: KIND_GPU }", one_node("0", taken={"0"}), "null", "to themselves"),
        ("{ count: 3 }", one_node("0", "1"), 1, "need 3 GPUs"),
        ("", one_node("0", gpus_promised=0.6), 0.5, "0.4 left"),
    ],
)
def test_what_cannot_be_placed_is_a_prompt_error(placed, groups, cluster, gpus, says):
    with pytest.raises(LoadError, match=f"{says}.*--force-cpu"):
        placed(groups, cluster, f"ray_actor_options: {{num_gpus: {gpus}}}")
