"""Which model is set aside when a pool keeps dying."""

from deployments.discovery.execution_record import ExecutionRecord, Running, read_record
from deployments.manager.crash_blame import CrashBlame

KILLER, BUSY = Running("killer", 5.0, 0.0), Running("busy", 6.0, 0.98)


def verdicts(deaths, apart_s=10):
    blame = CrashBlame()
    return [blame.culprit(running, number * apart_s) for number, running in enumerate(deaths)]


def test_three_deaths_set_aside_a_model_that_seldom_runs_and_clear_its_neighbours():
    found = verdicts([[BUSY, KILLER]] * 3 + [[BUSY]] * 8)
    assert found == [None, None, ("killer", 3)] + [None] * 8


def test_a_model_that_always_runs_takes_nine():
    assert verdicts([[BUSY]] * 9) == [None] * 8 + [("busy", 9)]


def test_of_a_caller_and_the_model_that_it_waits_for_the_latter_goes():
    assert verdicts([[Running("caller", 4.0, 0.0), KILLER]] * 3)[-1] == ("killer", 3)


def test_deaths_that_are_far_apart_or_with_nothing_running_count_against_none():
    assert not any(verdicts([[KILLER]] * 10, apart_s=400) + verdicts([[]] * 10))


def test_the_record_has_only_what_has_not_ended():
    record = ExecutionRecord()
    ended = record.begin(b"0123456789abcdef", 1.0, 0.5)
    record.begin(b"fedcba9876543210", 2.0, 0.25)
    record.end(ended)
    assert read_record(str(record.path)) == [Running("fedcba9876543210", 2.0, 0.25)]
    record.path.unlink()
    assert read_record(str(record.path)) == []
