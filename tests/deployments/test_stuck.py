import pytest

from deployments.discovery.control_protocol import Activity
from deployments.manager.stuck import why_stuck
from serve_app.config.serve_options import ServeOptions

WORKING = Activity(executions=500, longest_s=0.1, last_finished_s=0.01)
BLOCKED = Activity(running_s=21, last_finished_s=21)


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (BLOCKED, [WORKING]),
        (BLOCKED._replace(abandoned=True, cpu=1), [WORKING]),
        (BLOCKED._replace(abandoned=True, executions=1, longest_s=0.1), []),
    ],
)
def test_a_stuck_replica(own, others):
    assert why_stuck(own, others, ServeOptions())
    assert not why_stuck(own, others, ServeOptions(health_check_timeout_s=60))
    assert not why_stuck(own._replace(has_timeout=True), others, ServeOptions())


@pytest.mark.parametrize(
    ("own", "others"),
    [
        pytest.param(Activity(running_s=600, abandoned=True), [], id="its first execution"),
        pytest.param(BLOCKED._replace(executions=500), [], id="nothing to compare with"),
        pytest.param(BLOCKED._replace(abandoned=True, cpu=1, executions=1), [], id="little known"),
        pytest.param(BLOCKED._replace(cpu=1), [WORKING], id="computing"),
        pytest.param(BLOCKED._replace(waits_for_others=True), [WORKING], id="calling a model"),
        pytest.param(BLOCKED, [WORKING._replace(last_finished_s=21)], id="all wait alike"),
        pytest.param(BLOCKED._replace(abandoned=True), [WORKING._replace(longest_s=9)], id="slow"),
    ],
)
def test_a_replica_that_may_only_be_slow(own, others):
    assert not why_stuck(own, others, ServeOptions())
