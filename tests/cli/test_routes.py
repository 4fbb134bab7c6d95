"""--exec, --outputs, the Python examples and the pytest helper."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from small_suite import ROOT, build_golden, run, write_port

import kdtr
from kdtr.fixtures.registry import OPS
from kdtr.porting import pytest_cases

EXAMPLES = ROOT / "examples" / "python"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


@pytest.mark.slow
def test_the_one_request_example_is_short_and_exact(cli):
    example = EXAMPLES / "one_request.py"
    assert len(example.read_text().splitlines()) < 10
    ops = "--op", "tree_build", "--op", "tree_accept", "--op", "greedy_step"
    cli("check", "--impl", str(example), *ops, "--require", "exact", "--suite", "1")


def test_stress_on_a_command_prints_a_tiny_case_that_replays(check, tmp_path):
    write_port(tmp_path, "print('why', file=sys.stderr); out['tokens'][:, 0] ^= 1")
    server = (EXAMPLES / "server.py").read_text()
    server = re.sub('"tree_build": ".*"', '"tree_build": ""', server)
    Path("my server.py").write_text(server)
    command = f"LANG=C {shlex.quote(sys.executable)} 'my server.py'"
    result = check("--op", "tree_build", "--exec", command, command="stress", status=1)
    output = result.output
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
    assert result.run("replay", 1).splitlines()[0] == output.splitlines()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check golden --exec ./absent", "command not found"),
        ("check golden --exec 'echo loading; sleep 100'", r"printed 'loading\n' on stdout"),
        ("check golden --exec 'echo no device >&2; exit 3'", "its hello\n  no device"),
        ("stress --outputs golden", "cannot answer new inputs"),
    ],
)
def test_an_unusable_target_judges_nothing(cli, suite, arguments, message):
    assert message in cli(*shlex.split(arguments), status=2).stderr


def test_the_protocol_fits_one_screen_of_the_help(cli):
    protocol = cli("check", "--help").output.partition("The protocol of --exec")[2]
    assert all(word in protocol for word in ("hello", "ops/<op>", "meta/op", "out/<", "fault"))
    assert len(protocol.splitlines()) < 24


def test_saved_outputs(check, suite, tmp_path):
    folder = tmp_path / "my outputs" / "tree_build"
    folder.mkdir(parents=True)
    arguments = "golden", "--outputs", "my outputs"

    def detail_of_three():
        result = check(*arguments, status=1)
        assert result.grades == ["skipped", "exact", "error"]
        return result.cases["tree_build/three"]["detail"]

    np.savez(folder / "one.npz", **build_golden(budget=1).outputs)
    assert "there is no file my outputs/tree_build/three.*" in detail_of_three()
    (folder / "three.npz").write_bytes(b"PK\x03\x04")
    assert "three.npz" in detail_of_three()
    outputs = {f"out/{name}": value for name, value in build_golden().outputs.items()}
    kdtr.save(folder / "three.KDTR", outputs)
    assert "ambiguous" in detail_of_three()
    (folder / "three.npz").unlink()
    assert "PASSED: 2 cases of" in check(*arguments).output
    kdtr.save(folder / "three.KDTR", outputs | {"out/tokens": outputs["out/tokens"] + 1})
    result = check(*arguments, status=1)
    assert result.run("replay", 1).splitlines()[0] == result.output.splitlines()[0]


@pytest.mark.slow
def test_the_example_suite_has_one_test_for_each_case(tmp_path):
    count = sum(len(OPS[op].standard_cases()) for op in ("tree_build", "tree_accept"))
    done = run([*PYTEST, str(EXAMPLES / "test_port.py")], tmp_path)
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[-1].startswith(f"{count} passed in")


def test_the_pytest_helper_tells_every_outcome_apart(suite, tmp_path):
    write_port(tmp_path, "out['tokens'][0, 0] += budget == 3")
    short = "return dict(tokens=tree.tokens, parents=tree.parents, num_nodes=tree.num_nodes - 1)"
    write_port(tmp_path, short, name="short.py")  # which loses from 25% to 30% of the mass
    (tmp_path / "known.txt").write_text("tree_build/*")
    (tmp_path / "test_mine.py").write_text(
        "from kdtr.porting import pytest_cases\n"
        "port = {'impl': 'port.py', 'folder': 'golden'}\n"
        "TestA = pytest_cases(**port)\n"
        "TestB = pytest_cases(**port, ops='tree_build', expected_failures='known.txt')\n"
        "TestC = pytest_cases(**port, ops=['greedy_step'])\n"
        "TestD = pytest_cases(**port, cases='small')\n"
        "TestE = pytest_cases(**port, ops='tree_build', limit={'N': 1})\n"
        "short = port | {'impl': 'short.py', 'cases': 'three'}\n"
        "TestF = pytest_cases(**short, rule='any-size')\n"
        "TestG = pytest_cases(**short, max_mass_lost=0.4)\n"
        "TestH = pytest_cases(**short, max_mass_lost=0.1)\n"
        "TestI = pytest_cases(**short, max_mass_lost=0.4, strict=True)\n"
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
        ("F", "tree_build/three", "PASSED"),
        ("G", "tree_build/three", "PASSED"),
        ("H", "tree_build/three", "FAILED"),
        ("I", "tree_build/three", "FAILED"),
    ]
    assert "--case tree_build/three --impl port.py" in output
    assert "--max-mass-lost 0.1" in output


@pytest.mark.parametrize("options", [{"ops": ["build"]}, {"require": "good"}, {"command": "x"}])
def test_the_pytest_helper_refuses_bad_arguments(options):
    with pytest.raises(kdtr.InputError):
        pytest_cases(impl="port.py", **options)
