"""`check -x` and `check -j`."""

import shlex
import sys
from pathlib import Path

import pytest
from small_suite import ROOT

PORT = """
import os, time
from kdtr import reference

def tree_build(**a):
    if a["budget"] == 1:
        {}
    return reference.tree_build(**a)

def greedy_step(**a):
    return reference.greedy_step(**a)
"""
IMPL = "golden", "--impl", "port.py"
WRONG = 'a["root_token"] = a["root_token"] + 1'
SERVER = shlex.join([sys.executable, str(ROOT / "examples" / "python" / "server.py")])


def assert_same_on_two_processes(check, *flags, status):
    one, two = (check(*flags, jobs, status=status) for jobs in ("-j1", "-j2"))
    assert (two.output, two.report) == (one.output, one.report)
    return two


@pytest.mark.parametrize(
    ("fault", "grade"),
    [
        (WRONG, "wrong"),
        pytest.param("os._exit(3)", "error", marks=pytest.mark.slow),
        pytest.param("time.sleep(99)", "error", marks=pytest.mark.slow),
    ],
)
def test_jobs_change_no_verdict_and_no_saved_answer(check, suite, fault, grade):
    Path("port.py").write_text(PORT.format(fault))
    flags = *IMPL, "-v", "--timeout=3", "--save-outputs=saved"
    live = assert_same_on_two_processes(check, *flags, status=1)
    assert live.grades == ["exact", grade, "exact"]
    assert check("golden", "--outputs=saved", "-j2", status=1).verdicts == live.verdicts


@pytest.mark.slow
def test_jobs_check_a_command_on_the_standard_suite(check):
    result = assert_same_on_two_processes(check, "--exec", SERVER, "--case=default", status=0)
    assert result.grades.count("exact") > 2


@pytest.mark.slow
def test_a_worker_that_dies_ends_the_run_unjudged(check, suite):
    Path("port.py").write_text(PORT.format("os.kill(os.getppid(), 9)"))
    assert "the worker for tree_build died" in check(*IMPL, "-j2", status=2).output


@pytest.mark.parametrize("jobs", ["0", "-1", "many"])
def test_jobs_are_a_positive_number(cli, jobs):
    assert "a number from 1, or auto" in cli("check", "-j", jobs, status=2).output


def test_exit_first_stops_at_a_failure_and_leaves_its_answers_unfinished(check, suite):
    Path("port.py").write_text(PORT.format(WRONG))
    result = assert_same_on_two_processes(check, *IMPL, "-x", "--save-outputs=saved", status=1)
    assert (result.grades, result.report["not_run"]) == (["exact", "wrong"], 1)
    assert "-x cut the run short at its first failure: 1 not run" in result.output
    assert "realistic" not in result.output
    assert "is unfinished" in check("golden", "--outputs=saved", status=2).output


def test_exit_first_goes_on_past_an_expected_failure(check, suite):
    Path("port.py").write_text(PORT.format(WRONG))
    Path("known").write_text("one")
    result = assert_same_on_two_processes(check, *IMPL, "-x", "--expected-failures=known", status=0)
    assert result.grades == ["exact", "wrong", "exact"]
    assert not Path("kdtr-failures").exists()
