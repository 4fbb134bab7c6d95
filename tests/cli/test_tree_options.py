"""`--rule` and `--max-mass-lost`, and a tree without `parents`, from the commands and pytest."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from small_suite import run, write_port

# It stops a node early, which loses from 25% to 30% of the mass in the case `three`.
SHORT = """
out = vars(reference.tree_build(top_log_probs, top_token_ids, root_token, budget))
out = {name: out[name] for name in ("num_nodes", "tokens", "visibility")}
out["num_nodes"] = np.maximum(out["num_nodes"] - 1, 1)
"""


@pytest.mark.parametrize(
    ("flags", "grade", "status"),
    [
        ("", "valid", 1),
        ("--rule any-size", "optimal", 0),
        ("--rule chain-first", "valid", 1),
        ("--max-mass-lost 0.4", "valid", 0),
        ("--max-mass-lost 0.4 --require optimal", "valid", 1),
        ("--require valid --rule chain-first --max-mass-lost 0.1", "valid", 1),
    ],
)
def test_tree_build_under_the_flags(cli, suite, tmp_path, flags, grade, status):
    port = write_port(tmp_path, SHORT)
    words = "--case", "three", "--impl", port, "--json", "report.json", *flags.split()
    cli("check", str(suite), *words, status=status)
    (case,) = json.loads(Path("report.json").read_text())["cases"]
    assert case["grade"] == grade
    if status:
        assert set(flags.split()) <= set(shlex.split(case["replay"]))


@pytest.mark.parametrize("share", ["5", "-0.1", "nan"])
def test_a_share_outside_0_to_1_is_refused(cli, suite, tmp_path, share):
    words = "--impl", write_port(tmp_path), "--max-mass-lost", share
    assert "a share from 0 to 1" in cli("check", str(suite), *words, status=2).output


def test_stress_judges_tree_build_by_the_rule(cli, tmp_path):
    words = "--op", "tree_build", "--examples", "20", "--impl", write_port(tmp_path, SHORT)
    assert " optimal" in cli("stress", *words, "--rule", "any-size").output


def test_pytest_cases_takes_both_for_tree_build(suite, tmp_path):
    common = f"impl={write_port(tmp_path, SHORT)!r}, folder={str(suite)!r}, cases='three'"
    (tmp_path / "test_port.py").write_text(
        "from kdtr.porting import pytest_cases\n"
        f"TestRule = pytest_cases({common}, rule='any-size')\n"
        f"TestLoose = pytest_cases({common}, max_mass_lost=0.4)\n"
        f"TestTight = pytest_cases({common}, max_mass_lost=0.1)\n"
    )
    printed = run([sys.executable, "-m", "pytest", "-q"], tmp_path).stdout
    assert "1 failed, 2 passed" in printed
    assert "--max-mass-lost 0.1" in printed
