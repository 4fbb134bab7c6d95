"""Grades, groups, expected failures and JUnit, on outputs that need no process."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from small_suite import build_golden, write_port

import kdtr
from kdtr.fixtures.bundles import write_goldens

DIAGNOSE = "kdtr.check.diagnosis.Evidence.diagnose"
CHECK = "check", "golden", "--outputs", "out", "--json", "report.json", "--junit", "ci/junit.xml"


def answer(**outputs):
    Path("out/tree_build").mkdir(parents=True, exist_ok=True)
    for name, arrays in outputs.items():
        kdtr.save(f"out/tree_build/{name}.kdtr", arrays)


def right(budget):
    return build_golden(budget=budget).outputs


def wrong(budget):
    outputs = right(budget)
    outputs["tokens"][0, 0] += 100
    return outputs


def report():
    return json.loads(Path("report.json").read_text())


def junit():
    """Each test's outcome, once the totals are found to agree with them."""
    root = ElementTree.parse("ci/junit.xml").getroot()
    outcomes = {case.get("name"): case[0] for case in root.iter("testcase")}
    tags = [outcome.tag for outcome in outcomes.values()]
    totals = [int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == [len(tags), *map(tags.count, ("failure", "error", "skipped"))]
    return outcomes


def test_a_valid_tree_shows_its_loss_and_passes_only_if_that_is_enough(cli, suite, monkeypatch):
    monkeypatch.setattr(DIAGNOSE, lambda _, answer, passed: ("stops early",) * bool(answer))
    short = {name: right(3)[name] for name in ("tokens", "parents")}
    answer(one=right(1), three=short | {"num_nodes": right(3)["num_nodes"] - 1})
    failed, passed = cli(*CHECK, status=1).output, cli(*CHECK, "--require", "valid").output
    loss = report()["cases"][-1]["mass_lost"]
    assert 0 < loss == report()["mass_lost"] < 1
    assert failed.startswith("valid tree_build/three")
    assert "Pass --require valid to accept it" in failed
    assert "fails:" not in cli(*CHECK, "--require", "valid", "-v").output
    for output in failed, passed:
        assert f"mass lost: up to {100 * loss:.3g}%, in three" in output
        assert output.count("diagnosis: stops early") == 1


def test_one_bug_is_shown_once_by_its_smallest_case(cli, tmp_path):
    budgets = {f"case{9 - budget}": budget for budget in range(1, 9)}
    write_goldens(tmp_path / "golden", [build_golden(*each) for each in budgets.items()])
    answer(**{name: wrong(budget) for name, budget in budgets.items()})
    output = cli(*CHECK, status=1).output
    assert output.startswith("wrong tree_build/case8: ")
    assert output.count("replay:") == 1
    assert "the same symptom in 7 more cases" in output
    assert [len(group["cases"]) for group in report()["groups"]] == [8]
    assert cli(*CHECK, "-v", status=1).output.count("replay:") == 8


def test_an_expected_failure_passes_visibly(cli, suite):
    answer(one=right(1), three=wrong(3))
    Path("known").write_bytes(b"\xef\xbb\xbftree_build/th*  # a bug\r\n\r\n# greedy\r\nsmall\r\n")
    output = cli(*CHECK, "--expected-failures", "known").output
    assert "failed as expected: tree_build/three" in output
    assert "1 op, 1 failed as expected" in output
    assert report()["passed"] is report()["cases"][-1]["expected_failure"] is True
    assert (junit()["three"].tag, junit()["three"].get("type")) == ("skipped", "xfail")
    for deselecting in ("--case", "one"), ("--op", "tree_build"):
        cli(*CHECK, "--expected-failures", "known", *deselecting)


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ("tree_build/one", "tree_build/one passed"),
        ("tree_build/*", "tree_build/one passed"),
        ("tree_build/gone", "it matches no case"),
    ],
)
def test_a_stale_entry_fails_the_run(cli, suite, entry, why):
    answer(one=right(1), three=wrong(3))
    Path("known").write_text(f"tree_build/three\n{entry}")
    output = cli(*CHECK, "--expected-failures", "known", status=1).output
    assert f"stale expected failure {entry}: {why}" in output
    assert (report()["passed"], report()["stale"]) == (False, {entry: why})
    assert junit()[f"expected failure {entry}"].tag == "failure"


def test_junit_is_never_green_when_the_run_is_not(cli, suite):
    answer(one=wrong(1))
    cli(*CHECK, "--op", "greedy_step", "--op", "tree_build", status=1)
    assert {name: outcome.tag for name, outcome in junit().items()} == {
        "small": "skipped",
        "one": "failure",
        "three": "error",
        "--op greedy_step": "failure",
    }
    cli(*CHECK, "--case", "small", status=2)
    assert junit()["run"].get("message") == "no case ran"
    cli(*CHECK, "--case", "typo", status=2)
    assert "no case matches" in junit()["run"].get("message")


def test_a_targets_text_stays_text_in_junit(cli, suite, tmp_path):
    write_port(tmp_path, r"print('\0\x1b\uffff'); raise ValueError('</error>]]>&\x08')")
    cli("check", "golden", "--impl", "port.py", "--case", "one", *CHECK[-2:], status=1)
    assert r"</error>]]>&\x08" in junit()["one"].get("message")
    assert r"printed: \x00\x1b\uffff" in junit()["one"].text


def test_listing_needs_no_target(cli, suite):
    output = cli("check", "golden", "--list", "--op", "tree_build").output
    assert output == "tree_build/one\ntree_build/three\n"
    assert cli("check", "--list", "--case", "tree_b*d/default").output == "tree_build/default\n"
