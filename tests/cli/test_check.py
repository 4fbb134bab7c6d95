import json
import re
from pathlib import Path

import pytest
from small_suite import KDTR, allow_interrupts, build_golden, run, write_port

from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.registry import OPS

WRONG = "out['tokens'][-1, 0] += 1"


def report():
    return json.loads(Path("report.json").read_text())


def replay_of(output):
    (command,) = re.findall(r"^  replay: (.*)$", output, re.MULTILINE)
    return command


def test_a_pass_shows_what_was_skipped_and_unchecked(cli, suite, tmp_path):
    write_port(tmp_path, "del out['scores']")
    result = cli("check", "golden", "--impl", "port.py", "--json", "report.json")
    assert result.output.splitlines() == [
        "tree_build: 2 exact",
        "  unchecked, because not returned: scores",
        "not run, because the target has no such op: greedy_step",
        "PASSED: 2 cases of 1 op, 1 unchecked output (target port.py, require optimal). "
        "The port has no other ops.",
    ]
    assert report()["passed"] is True
    assert [(case["id"], case["grade"], case["unchecked"]) for case in report()["cases"]] == [
        ("greedy_step/small", "skipped", []),
        ("tree_build/one", "exact", ["scores"]),
        ("tree_build/three", "exact", ["scores"]),
    ]


def test_a_failure_prints_a_command_that_replays_just_it(cli, tmp_path):
    write_goldens(tmp_path / "-my goldens", [build_golden("it's [x] $y*"), build_golden(budget=1)])
    write_port(tmp_path, f"if budget == 3: {WRONG}", name="my port.py")
    first = cli("check", "./-my goldens", "--impl", "my port.py", "--json", "report.json", status=1)
    again = run(replay_of(first.output), tmp_path, shell=True)
    assert again.returncode == 1
    assert again.stdout.splitlines()[0] == first.output.splitlines()[0]
    assert "FAILED: 1 case of 1 op, 1 failed" in again.stdout
    assert report()["passed"] is False
    assert "request 1" in report()["cases"][0]["detail"]


def test_the_standard_suite_replays_with_its_seed(cli, tmp_path):
    write_port(tmp_path, "raise ValueError(top_token_ids.sum(), top_log_probs.sum())")
    arguments = "check", "--impl", "port.py", "--op", "tree_build", "--case", "default"
    first = cli(*arguments, "--seed", "5", status=1).output
    assert run(replay_of(first), tmp_path, shell=True).stdout == first
    assert cli(*arguments, status=1).output.splitlines()[0] != first.splitlines()[0]


def test_a_targets_text_stays_text(cli, suite, tmp_path):
    write_port(tmp_path, r"print('\x1b[2J\r\x9b'); raise ValueError('[/red]\x1b[31m\nPASSED')")
    output = cli("check", "golden", "--impl", "port.py", "--case", "one", status=1).output
    assert r"[/red]\x1b[31m" in output
    assert r"printed: \x1b[2J" in output
    assert output.replace("\n", "").isprintable()
    assert "\nPASSED" not in output


def test_a_skip_is_never_a_pass(cli, suite, tmp_path):
    arguments = "check", "golden", "--impl", write_port(tmp_path)
    result = cli(*arguments, "--op", "tree_build", "--op", "greedy_step", status=1)
    assert "no case ran for --op greedy_step" in result.output
    assert "NOTHING JUDGED" in cli(*arguments, "--case", "greedy_step/*", status=2).output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent: No such file"),
        ("empty", "empty holds no .kdtr files"),
        ("golden --op tree_accept", "golden holds no case of tree_accept"),
        ("golden --case typo", "no case matches --case typo"),
        ("golden --seed 1", "cannot go with DIR"),
        ("golden --impl absent.py", "there is no file absent.py"),
        ("cut", "small.kdtr: truncated"),
    ],
)
def test_nothing_judged_gets_one_line_and_replaces_an_old_report(cli, suite, arguments, message):
    Path("empty").mkdir()
    (cut,) = write_goldens(Path("cut"), [build_golden()])
    cut.write_bytes(cut.read_bytes()[:-1])
    Path("report.json").write_text('{"passed": true}')
    result = cli("check", *arguments.split(), "--json", "report.json", status=2)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert report()["passed"] is False
    assert message in report()["error"]


@pytest.mark.parametrize("arguments", ["--op x", "--require x", "--timeout 0", "--timeout nan"])
def test_bad_usage(cli, arguments):
    assert "Invalid value" in cli("check", *arguments.split(), status=2).stderr


def test_without_a_gpu_the_error_points_to_impl(suite, tmp_path):
    result = run([*KDTR, "check", "golden"], tmp_path)
    assert result.returncode == 2
    assert "--impl FILE.py" in result.stderr
    assert "Traceback" not in result.stderr


def test_stress_saves_a_failure_that_check_replays(cli, tmp_path):
    write_port(tmp_path, f"if budget >= 2: {WRONG}")
    arguments = "stress", "--impl", "port.py", "--examples", "100", "--save", "my finds"
    output = cli(*arguments, "--json", "report.json", status=1).output
    (failure,) = [case for case in report()["cases"] if case["grade"] == "wrong"]
    assert failure["replay"] == replay_of(output)
    again = run(failure["replay"], tmp_path, shell=True)
    assert again.returncode == 1
    assert f"wrong {failure['id']}: {failure['detail']}" in again.stdout
    cli("check", "my finds", "--impl", write_port(tmp_path, name="fixed.py"))


def test_a_passing_stress_counts_each_op_and_leaves_no_litter(tmp_path):
    # A second example would come from some op's `large` strategy, and take seconds.
    result = run([*KDTR, "stress", "--impl", "kdtr.reference", "--examples", "1"], tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(f"{op}: 1 " in result.stdout for op in OPS)
    assert not list(tmp_path.iterdir())


def test_stress_prints_each_op_as_it_ends(tmp_path):
    top = "def tree_accept(**arguments):\n    os.kill(os.getppid(), 2)\n    time.sleep(60)"
    port = write_port(tmp_path, top=f"import time\n{top}")
    command = [*KDTR, "stress", "--impl", port, "--examples", "7"]
    result = run(command, tmp_path, preexec_fn=allow_interrupts)
    assert (result.returncode, result.stdout.splitlines()[0]) == (130, "tree_build: 7 exact")


def test_a_port_given_as_the_goldens_gets_the_missing_flag(cli, tmp_path):
    write_port(tmp_path)
    assert "pass --impl port.py" in cli("check", "port.py", status=2).output
