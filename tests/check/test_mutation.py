"""No bug survives the standard suite, and no sound variant fails it."""

import json
from dataclasses import replace
from itertools import chain

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from standard_goldens import crossed_goldens, goldens, quick_strategies

from kdtr.check.mutation import answer, try_mutant
from kdtr.cli import main
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.verdict import Grade

MUTANTS = {f"{op.name}/{m.name}": m for op in OPS.values() for m in op.mutants()}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_mutant_gets_its_grade(name):
    op = name.split("/")[0]
    suite = goldens(op).values()
    if MUTANTS[name].grade is Grade.WRONG:
        # The first catch ends the trial, and a small case usually makes one.
        suite = sorted(suite, key=lambda g: sum(a.nbytes for a in (g.inputs | g.outputs).values()))
        suite = chain(suite, crossed_goldens(op))
    assert try_mutant(MUTANTS[name], suite, quick=True).problem == ""


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_names_and_diagnoses_are_distinct(op):
    mutants = op.mutants()
    assert len({m.name for m in mutants}) == len({m.diagnosis for m in mutants}) == len(mutants) > 0
    for mutant in mutants:
        assert mutant.diagnosis.endswith(": harmless") == (mutant.grade in ("exact", "optimal"))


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
