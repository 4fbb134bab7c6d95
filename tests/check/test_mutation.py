"""No bug survives the standard suite, and no sound variant fails it."""

import json
from dataclasses import replace
from itertools import chain, islice

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from standard_goldens import goldens, pairwise_goldens, quick_strategies

from kdtr.check.mutation import answer, try_mutant
from kdtr.cli import main
from kdtr.fixtures.profiles import mended
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.verdict import Grade

MUTANTS = {f"{op.name}/{m.name}": m for op in OPS.values() for m in op.mutants()}

# The bugs that `--profile realistic` lets pass, by the input that alone can show them.
NEED_UNUSUAL_INPUT = {
    "budget-0-drafts",  # a size of 0
    *("rows-sorted-alone", "scores-clamped", "clamp-above-0"),  # unsorted or positive rows
    "empty-request-walked",  # a walk of no nodes
    *("mask-lower-triangle", "mask-own-tile", "empty-row-nan", "sinks-empty-row-lse"),  # no tree
    "scale-after-mask",  # a scale of 0 or less
    *("path-sorted", "root-assumed", "last-in-place", "rows-1024", "in-path-order"),  # tangled
    *("nans-by-value", "reads-before-window", "reads-last-page-whole"),  # NaN
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTANTS)
def test_the_mutant_gets_its_grade(name):
    op = name.split("/")[0]
    suite = goldens(op).values()
    if MUTANTS[name].grade.rank >= Grade.VALID.rank:
        # The first catch ends the trial, and a small case usually makes one.
        suite = sorted(suite, key=lambda g: sum(a.nbytes for a in (g.inputs | g.outputs).values()))
        suite = chain(suite, pairwise_goldens(op))
    trial = try_mutant(MUTANTS[name], suite, quick=True)
    assert trial.problem == ""
    if trial.grade.rank > Grade.OPTIMAL.rank and trial.mutant.name not in NEED_UNUSUAL_INPUT:
        assert fails_when_realistic(op, trial)


def fails_when_realistic(op, trial):
    """The cases that caught it go first, since mending seldom takes their point away."""
    named = chain(goldens(op).values(), pairwise_goldens(op))
    catches = islice((each for each in named if each.name in trial.caught_by), 1)
    suite = filter(None, map(mended, chain(catches, goldens(op).values(), pairwise_goldens(op))))
    failing = replace(trial.mutant, grade=Grade.VALID)
    return try_mutant(failing, suite, quick=True).grade.rank >= Grade.VALID.rank


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_names_and_diagnoses_are_distinct(op):
    mutants = op.mutants()
    assert len({m.name for m in mutants}) == len({m.diagnosis for m in mutants}) == len(mutants) > 0
    for mutant in mutants:
        assert mutant.diagnosis.endswith(": harmless") == (mutant.grade in ("exact", "optimal"))


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_mutants_answer_any_inputs_and_change_nothing(op):
    for strategy in quick_strategies(op.name).values():

        @settings(max_examples=4, derandomize=True, deadline=None, database=None)
        @given(strategy)
        def sweep(inputs):
            golden = op.golden("", "", {name: array.copy() for name, array in inputs.items()})
            for array in (golden.inputs | golden.outputs).values():
                array.flags.writeable = False
            for mutant in op.mutants():
                verdict = op.judge(golden, answer(mutant, golden), False)
                assert verdict.grade.rank <= mutant.grade.rank, (mutant.name, verdict)

        sweep()


def run(monkeypatch, mutant, *arguments):
    op = OPS["tree_accept"]
    monkeypatch.setitem(OPS, op.name, replace(op, mutants=lambda: [mutant]))
    return CliRunner().invoke(main, ["mutants", "--op", op.name, "--suite", "1", *arguments])


BUG = MUTANTS["tree_accept/stop-0-ignored"]


def test_the_command_names_the_cases(monkeypatch, tmp_path):
    result = run(monkeypatch, BUG, "--json", str(tmp_path / "out.json"))
    assert result.exit_code == 0
    assert "caught by stop-zero\nPASSED" in result.stdout
    report = json.loads(run(monkeypatch, BUG, "--json").stdout)
    assert report == json.loads((tmp_path / "out.json").read_text())
    assert report["mutants"][0]["caught_by"] == {"stop-zero": "wrong"}


@pytest.mark.parametrize(
    ("change", "words"),
    [({"run": lambda golden: golden.outputs}, "survived"), ({"grade": Grade.EXACT}, "too low")],
)
def test_the_command_fails_on_a_survivor_or_a_sound_failure(monkeypatch, change, words):
    result = run(monkeypatch, replace(BUG, **change))
    assert result.exit_code == 1
    assert words in result.stdout
