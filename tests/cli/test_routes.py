"""--exec, --outputs, the Python examples and the pytest helper."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from small_suite import ROOT, build_golden, run, write_port

import kdtr
from kdtr.check.selection import whole_suite
from kdtr.fixtures.registry import OPS
from kdtr.porting import pytest_cases

EXAMPLES = ROOT / "examples" / "python"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


@pytest.fixture(autouse=True)
def this_kdtr(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def cases():
    return {case["id"]: case for case in json.loads(Path("report.json").read_text())["cases"]}


def assert_replays(output, tmp_path):
    again = run(re.search(r"^  replay: (.*)$", output, re.MULTILINE)[1], tmp_path, shell=True)
    assert again.returncode == 1
    assert again.stdout.splitlines()[0] == output.splitlines()[0]


def test_the_example_server_has_every_op(cli):
    command = shlex.join([sys.executable, str(EXAMPLES / "server.py")])
    cli("check", "--exec", command, "--case", "default", "--json", "report.json")
    assert all(case["grade"] in ("exact", OPS[case["op"]].pass_line) for case in cases().values())


def test_the_one_request_example_is_short_and_exact(cli):
    example = EXAMPLES / "one_request.py"
    assert len(example.read_text().splitlines()) < 10
    ops = "--op", "tree_build", "--op", "tree_accept", "--op", "greedy_step"
    cli("check", "--impl", str(example), *ops, "--require", "exact", "--suite", "1")


def test_stress_on_a_command_prints_a_tiny_case_that_replays(cli, tmp_path):
    write_port(tmp_path, "print('why', file=sys.stderr); out['tokens'][:, 0] ^= 1")
    server = (EXAMPLES / "server.py").read_text()
    server = re.sub('"tree_build": ".*"', '"tree_build": ""', server)
    Path("my server.py").write_text(server)
    command = f"LANG=C {shlex.quote(sys.executable)} 'my server.py'"
    output = cli("stress", "--op", "tree_build", "--exec", command, status=1).output
    assert "printed: why" in output
    assert "top_log_probs" in output
    (saved,) = Path("kdtr-failures").rglob("*.kdtr")
    case = kdtr.load(saved)
    assert case["in/top_log_probs"].size <= 4
    expected, returned = output.split("expected:")[1].split("returned:")
    tokens = case["out/tokens"].tolist()
    flipped = [[root ^ 1, *drafts] for root, *drafts in tokens]
    assert re.search("tokens: .* = (.*)", expected)[1] == str(tokens)
    assert re.search("tokens: .* = (.*)", returned)[1] == str(flipped)
    assert_replays(output, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check golden --exec ./absent", "command not found"),
        ("check golden --exec 'echo loading; sleep 100'", r"printed 'loading\n' on stdout"),
        ("check golden --exec 'echo no device >&2; exit 3'", "its hello\n  no device"),
        ("check golden --exec ''", "--exec is empty"),
        ("check golden --exec x --impl gpu", "--impl and --exec each name a target"),
        ("check golden --exec x --outputs y", "--exec and --outputs each name a target"),
        ("check golden --outputs absent", "there is no folder absent"),
        ("check golden --outputs .", "holds no outputs"),
        ("check golden --impl x.py --expected-failures absent", "absent: No such file"),
        ("stress --outputs golden", "cannot answer new inputs"),
    ],
)
def test_an_unusable_target_judges_nothing(cli, suite, arguments, message):
    assert message in cli(*shlex.split(arguments), status=2).stderr


def test_the_protocol_fits_one_screen_of_the_help(cli):
    protocol = cli("check", "--help").output.partition("The protocol of --exec")[2]
    assert all(word in protocol for word in ("hello", "ops/<op>", "meta/op", "out/<", "fault"))
    assert len(protocol.splitlines()) < 24


def test_saved_outputs(cli, suite, tmp_path):
    folder = tmp_path / "my outputs" / "tree_build"
    folder.mkdir(parents=True)
    arguments = "check", "golden", "--outputs", "my outputs", "--json", "report.json"

    def detail_of_three():
        cli(*arguments, status=1)
        assert [case["grade"] for case in cases().values()] == ["skipped", "exact", "error"]
        return cases()["tree_build/three"]["detail"]

    np.savez(folder / "one.npz", **build_golden(budget=1).outputs)
    assert "there is no file my outputs/tree_build/three.*" in detail_of_three()
    (folder / "three.npz").write_bytes(b"PK\x03\x04")
    assert "three.npz" in detail_of_three()
    outputs = {f"out/{name}": value for name, value in build_golden().outputs.items()}
    kdtr.save(folder / "three.KDTR", outputs)
    assert "ambiguous" in detail_of_three()
    (folder / "three.npz").unlink()
    assert "PASSED: 2 cases of" in cli(*arguments).output
    kdtr.save(folder / "three.KDTR", outputs | {"out/tokens": outputs["out/tokens"] + 1})
    assert_replays(cli(*arguments, status=1).output, tmp_path)


@pytest.mark.slow
def test_the_example_suite_has_one_test_for_each_case(tmp_path):
    count = sum(source.op.name in ("tree_build", "tree_accept") for source in whole_suite(None, 0))
    done = run([*PYTEST, str(EXAMPLES / "test_port.py")], tmp_path)
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[-1].startswith(f"{count} passed in")


def test_the_pytest_helper_tells_every_outcome_apart(suite, tmp_path):
    write_port(tmp_path, "out['tokens'][0, 0] += budget == 3")
    (tmp_path / "known.txt").write_text("tree_build/*")
    (tmp_path / "test_mine.py").write_text(
        "from kdtr.porting import pytest_cases\n"
        "port = {'impl': 'port.py', 'folder': 'golden'}\n"
        "TestA = pytest_cases(**port)\n"
        "TestB = pytest_cases(**port, ops='tree_build', expected_failures='known.txt')\n"
        "TestC = pytest_cases(**port, ops=['greedy_step'])\n"
        "TestD = pytest_cases(**port, cases='small')\n"
        "TestE = pytest_cases(**port, ops='tree_build', limit={'N': 1})\n"
    )
    output = run([*PYTEST, "-vv", "test_mine.py"], tmp_path).stdout
    assert re.findall(r"^test_mine.py::Test(.)::test_case\[(.*?)\] (\w+)", output, re.M) == [
        ("A", "greedy_step/small", "SKIPPED"),
        ("A", "tree_build/one", "PASSED"),
        ("A", "tree_build/three", "FAILED"),
        ("B", "tree_build/one", "FAILED"),
        ("B", "tree_build/three", "XFAIL"),
        ("C", "greedy_step/small", "FAILED"),
        ("D", "greedy_step/small", "FAILED"),
        ("E", "tree_build/one", "SKIPPED"),
        ("E", "tree_build/three", "FAILED"),
    ]
    assert "--case tree_build/three --impl port.py" in output


@pytest.mark.parametrize("options", [{"ops": ["build"]}, {"require": "good"}, {"command": "x"}])
def test_the_pytest_helper_refuses_bad_arguments(options):
    with pytest.raises(kdtr.InputError):
        pytest_cases(impl="port.py", **options)
