import shlex
from pathlib import Path

import pytest
from small_suite import KDTR, allow_interrupts, build_golden, run, write_port

from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.registry import OPS

WRONG = "out['tokens'][-1, 0] += 1"


def test_a_pass_shows_what_was_skipped_and_unchecked(check, suite, tmp_path):
    write_port(tmp_path, "del out['scores']")
    result = check("golden", "--impl", "port.py")
    assert result.output.splitlines() == [
        "tree_build: 2 exact",
        "  unchecked, because not returned: scores",
        "not run, because the port has no such op: greedy_step",
        "PASSED: 2 cases of 1 op, 1 unchecked output (target port.py, require optimal). "
        "The port has no other ops.",
    ]
    assert result.report["passed"] is True
    assert [(name, case["grade"], case["unchecked"]) for name, case in result.cases.items()] == [
        ("greedy_step/small", "skipped", []),
        ("tree_build/one", "exact", ["scores"]),
        ("tree_build/three", "exact", ["scores"]),
    ]


def test_a_failure_prints_a_command_that_replays_just_it(check, tmp_path):
    write_goldens(tmp_path / "-my goldens", [build_golden("it's [x] $y*"), build_golden(budget=1)])
    write_port(tmp_path, f"if budget == 3: {WRONG}", name="my port.py")
    first = check("./-my goldens", "--impl", "my port.py", status=1)
    again = run(first.printed("replay")[0], tmp_path, shell=True)
    assert again.returncode == 1
    assert again.stdout.splitlines()[0] == first.output.splitlines()[0]
    assert "FAILED: 1 case of 1 op, 1 failed" in again.stdout
    assert first.report["passed"] is False
    assert "request 1" in first.report["cases"][0]["detail"]


def test_the_standard_suite_replays_with_its_seed(check, port):
    body = "raise ValueError(a['top_token_ids'].sum(), a['top_log_probs'].sum())"
    arguments = *port("tree_build", body), "--case", "default"
    first = check(*arguments, "--seed", "5", status=1)
    assert first.run("replay", 1) == first.output
    assert check(*arguments, status=1).verdicts != first.verdicts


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
    assert "but no verdict on greedy_step" in result.output.splitlines()[-1]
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
        ("port.py", "pass --impl port.py"),
        ("golden --exec ''", "--exec is empty"),
        ("golden --exec x --impl gpu", "--impl and --exec each name a target"),
        ("golden --exec x --outputs y", "--exec and --outputs each name a target"),
        ("golden --outputs absent", "there is no folder absent"),
        ("golden --outputs .", "holds no outputs"),
        ("golden --impl x.py --expected-failures absent", "absent: No such file"),
        ("golden --limit bugdet=3", "nearest: budget"),
        ("golden --limit N", "NAME=MAX"),
        *((f"golden --max-mass-lost {share}", "a share from 0 to 1") for share in (5, -0.1, "nan")),
        ("cut", "small.kdtr: truncated"),
    ],
)
def test_nothing_judged_gets_one_line_and_replaces_an_old_report(check, suite, arguments, message):
    Path("empty").mkdir()
    (cut,) = write_goldens(Path("cut"), [build_golden()])
    cut.write_bytes(cut.read_bytes()[:-1])
    Path("report.json").write_text('{"passed": true}')
    result = check(*shlex.split(arguments), status=2)
    assert result.output == f"kdtr: {result.report['error']}\n"
    assert message in result.output
    assert result.report["passed"] is False


@pytest.mark.parametrize("arguments", ["--op x", "--require x", "--timeout 0", "--timeout nan"])
def test_bad_usage(cli, arguments):
    assert "Invalid value" in cli("check", *arguments.split(), status=2).stderr


def test_without_a_gpu_the_error_points_to_impl(suite, tmp_path):
    result = run([*KDTR, "check", "golden"], tmp_path)
    assert result.returncode == 2
    assert "--impl FILE.py" in result.stderr
    assert "Traceback" not in result.stderr


def test_stress_saves_a_failure_that_check_replays(check, tmp_path):
    write_port(tmp_path, f"if budget >= 2: {WRONG}")
    found = check("--impl", "port.py", "--save", "my finds", command="stress", status=1)
    (failure,) = [case for case in found.report["cases"] if case["grade"] == "wrong"]
    assert [failure["replay"]] == found.printed("replay")
    assert f"wrong {failure['id']}: {failure['detail']}" in found.run("replay", 1)
    check("my finds", "--impl", write_port(tmp_path, name="fixed.py"))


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
