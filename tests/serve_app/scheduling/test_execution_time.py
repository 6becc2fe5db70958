from serve_app.scheduling.execution_time import ExecutionTime


def runs(estimate, count, took_s, cpu_s, is_alone=False):
    """Whether each was taken for a quick one."""
    taken = []
    for _ in range(count):
        taken.append(estimate.is_quick(is_alone))
        estimate.note_quick_run(took_s) if taken[-1] else estimate.note_slow_run(took_s, cpu_s)
    return taken


def test_a_model_is_slow_until_it_proves_quick_and_one_outlier_changes_nothing():
    estimate = ExecutionTime(3e-4, 3e-3)
    assert runs(estimate, 3, 1e-4, 1e-4) == [False, True, True]
    runs(estimate, 1, 0.01, 0.01)
    assert estimate.is_quick(False)
    runs(estimate, 1, 1, 1)
    assert not estimate.is_quick(True)


def test_a_lone_request_may_take_longer():
    estimate = ExecutionTime(3e-4, 3e-3)
    runs(estimate, 5, 1e-3, 1e-3)
    assert estimate.is_quick(True) and not estimate.is_quick(False)


def test_a_model_that_waits_gets_ever_fewer_trials():
    taken = runs(ExecutionTime(3e-4, 3e-3), 5000, 5e-3, 2e-4)
    assert 0 < sum(taken) < 20
