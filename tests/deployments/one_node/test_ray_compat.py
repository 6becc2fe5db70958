"""What `ray_compat` takes from Ray's private parts. A new Ray that changes any fails here."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve

from deployments import ray_compat
from serve_app.core.model_process import allow_signal_handlers
from tests.support.client import until

ON_HEAD = {"num_cpus": 0, "resources": ray_compat.ON_HEAD_NODE}


def test_a_replica_as_a_plain_actor():
    @serve.deployment(ray_actor_options=ON_HEAD)
    class Probe:
        async def __call__(self):
            name = ray.get_runtime_context().get_actor_name()
            return ray_compat.this_actor(), name, os.getpid(), ray_compat.node_environment()

    ray_compat.begin_deploying("probe", Probe.bind(), wait_for_deployments=True)
    actor, name, pid, variables = serve.get_app_handle("probe").remote().result()
    assert ray.get(ray_compat.call_in(actor, lambda _, add: os.getpid() + add, 1)) == pid + 1
    assert ray_compat.replica_named(name) == actor
    assert psutil.Process(pid).parent().name() == "raylet"
    assert variables["RAY_TMPDIR"] == os.environ["RAY_TMPDIR"]
    assert variables.get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")
    ray_compat.begin_deleting("probe")
    until(lambda: "probe" not in serve.status().applications)


@pytest.mark.parametrize("runtime_env", [{}, {"working_dir": "file:///absent/code.zip"}])
def test_the_cause_of_a_failed_deployment(runtime_env):
    options = ON_HEAD | {"runtime_env": runtime_env}

    @serve.deployment(ray_actor_options=options, max_constructor_retry_count=1)
    class Broken:
        def __init__(self):
            raise ValueError("the cause")

    ray_compat.begin_deploying("broken", Broken.bind())
    failure = until(lambda: ray_compat.deploy_failure(serve.status().applications["broken"]))
    serve.delete("broken")
    assert ray_compat.is_runtime_env_failure(failure) == bool(runtime_env)
    assert runtime_env or failure.splitlines()[-1] == "ValueError: the cause"


def test_a_function_at_a_workers_start_and_a_change_of_replicas():
    variables = ray_compat.run_at_worker_start(allow_signal_handlers)

    @serve.deployment(ray_actor_options=ON_HEAD | {"runtime_env": {"env_vars": variables}})
    class Probe:
        def __call__(self):
            return signal.signal(signal.SIGUSR1, signal.SIG_IGN), os.getpid()

    def running():
        return serve.status().applications["grown"].deployments["Probe"].replica_states

    ray_compat.begin_deploying("grown", Probe.bind(), wait_for_deployments=True, can_resize=True)
    before, pid = serve.get_app_handle("grown").remote().result()
    assert before == signal.SIG_DFL
    ray_compat.set_replicas("grown", "Probe", 2)
    until(lambda: running() == {"RUNNING": 2})
    assert psutil.pid_exists(pid)
    serve.delete("grown")


def test_the_key_value_store():
    ray_compat.kv_put("a/b", b"c")
    assert ray_compat.kv_get("a/b") == b"c"
    ray_compat.kv_delete_prefix("a/")
    assert ray_compat.kv_get("a/b") is None


def test_ray_reads_the_variables():
    code = """if True:
        import os, ray
        from ray._common.usage.usage_lib import usage_stats_enabled
        from ray._private import ray_constants as core
        from ray.dashboard.modules.reporter import reporter_consts
        from ray.serve._private import constants as serve
        assert not serve.RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD
        assert not serve.RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP
        assert not (usage_stats_enabled() or core.RAY_DEDUP_LOGS or core.ENABLE_RAY_CLUSTER)
        assert serve.RAY_SERVE_METRICS_EXPORT_INTERVAL_MS == 10_000
        assert reporter_consts.REPORTER_UPDATE_INTERVAL_MS == 600_000
        assert not ray._private.auto_init_hook.enable_auto_connect
        assert core.LOG_MONITOR_MAX_OPEN_FILES == 32
        assert core.RAY_FLUSH_DRIVER_LOGS and os.environ[core.RAY_WORKER_NICENESS] == "0"
    """
    variables = ray_compat.ONE_EVENT_LOOP | ray_compat.FOR_THE_DRIVER
    variables |= ray_compat.FOR_A_LOCAL_CLUSTER
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
    # The raylet has no way to show its settings, but knows each by its name.
    raylet = (Path(ray.__file__).parent / "core/src/ray/raylet/raylet").read_bytes()
    for name in variables.keys() - {"RAY_worker_niceness"}:
        assert name.isupper() or name.removeprefix("RAY_").encode() in raylet
