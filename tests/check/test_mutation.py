"""No bug survives the standard suite, and no sound variant fails it."""

import json
import re
from dataclasses import replace
from itertools import chain, islice

import pytest
from click.testing import CliRunner
from judging import drawn, judge
from standard_goldens import ATTENTION_OPS, goldens, pairwise_goldens

from kdtr.check.mutation import answer, try_mutant
from kdtr.cli import main
from kdtr.fixtures.profiles import sanitized
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.tree.mutants.builder import Builder
from kdtr.fixtures.tree.mutants.walker import Walker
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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some mutants make NaN
@pytest.mark.parametrize("op", OPS)
def test_a_verdict_holds_the_request_that_it_names(op):
    golden = goldens(op)["default"]
    verdicts = [golden.op.judge(golden, m.run(golden), False) for m in OPS[op].mutants()[::4]]
    named = [re.search(r"\brequest (\d+)", each.detail) for each in verdicts]
    assert any(named)
    assert [each.request for each in verdicts] == [each and int(each[1]) for each in named]


def fails_when_realistic(op, trial):
    """The cases that caught it go first, since sanitizing seldom takes their point away."""
    named = chain(goldens(op).values(), pairwise_goldens(op))
    catches = islice((each for each in named if each.name in trial.caught_by), 1)
    suite = filter(None, map(sanitized, chain(catches, goldens(op).values(), pairwise_goldens(op))))
    failing = replace(trial.mutant, grade=Grade.VALID)
    return try_mutant(failing, suite, quick=True).grade.rank >= Grade.VALID.rank


@pytest.mark.parametrize(("op", "right"), [("tree_build", Builder()), ("tree_accept", Walker())])
def test_without_a_mistake_the_tree_mutants_port_is_exact(op, right):
    for golden in *goldens(op).values(), *goldens("greedy_step").values():
        for name, array in right(golden).items():
            assert array.tobytes() == golden.outputs[name].tobytes(), (golden.id, name)


def forms(case, *suffixes):
    return " ".join(case + suffix for suffix in suffixes)


TYPES = "-float16", "-float32"
FORMS = *TYPES, "-channel-g"  # a port may have other code for each type or option
FAINT = "faint-updates-float32 no-decay-float32 channel-g-float32"
DELTA_RULE = {
    "powers-summed": forms("equal-keys", "", *FORMS),
    "decays-divided": forms("strong-decay", "", *FORMS, "-channel-g-alone"),
    "epsilon-outside": forms("tiny-keys", "", *FORMS),
    "beta-clamped": forms("repeated-keys", *FORMS),
    "beta-on-v": "repeated-keys",
    "decay-last": "decay-spikes",
    "no-epsilon": "zero-keys",
    "channel-g-ignored": "channel-g",
    "zero-g-skipped": "channel-g-alone",
    **dict.fromkeys(("state-bfloat16", "state-float16"), FAINT),
}
# For each op, bugs and the cases that hunt them.
HUNTS = {
    "draft_topk": {
        "masked-first-nan": "crafted-masked-first",
        "buffer-4096": "crowded-4097-bfloat16",
        "buffer-16384": "crowded-16385-float16",
        "tail-not-summed": "vocabulary-8191",
        **dict.fromkeys(("block-quota", "thread-quota"), "packed-winners"),
    },
    "target_pick": {
        "ties-to-lowest-thread": "ties-bfloat16",
        **dict.fromkeys(("inclusive", "always-greedy"), "crafted-sampled"),
    },
    "kv_compact": {
        "contiguous-path": "default",
        "racing-warps": "overlapping",
        **dict.fromkeys(("nothing-moved", "slots-as-pages", "overlapping-copy"), "by-hand"),
    },
    **{
        op: {
            "shared-by-first-page": "shared-pages-forked",
            "pages-judged-by-ends": "pages-nearly-in-order",
        }
        for op in ATTENTION_OPS
    },
    "verify_conv": {"children-cap-64": forms("hubs", "", *TYPES, "-taps-2", "-taps-3")},
    "commit_conv": {"chain-assumed": forms("starts-in-place", "", *TYPES, "-taps-2", "-taps-3")},
    "verify_delta_rule": {
        **DELTA_RULE,
        "key-head-modulo": "real-48",
        "scale-assumed": forms("scale", *FORMS),
        "children-cap-64": forms("hubs", "", *FORMS, "-head-128"),
        "decay-rounded": forms("faint-decay", "", "-float16", "-channel-g"),
    },
    "commit_delta_rule": {
        **DELTA_RULE,
        "key-head-modulo": "real-32",
        "padding-commits": forms("padded-requests", *FORMS),
        "chain-assumed": forms("starts-in-place", "", *FORMS, "-head-128"),
        # Even in a port that takes only 16-bit inputs and heads of 128.
        **dict.fromkeys(("state-bfloat16", "state-float16"), f"{FAINT} faint-updates"),
    },
}


@pytest.mark.parametrize(("op", "bug"), [(op, bug) for op in HUNTS for bug in HUNTS[op]])
def test_a_case_catches_the_bug_that_it_hunts(op, bug):
    cases = HUNTS[op][bug].split()
    trial = try_mutant(MUTANTS[f"{op}/{bug}"], [goldens(op)[case] for case in cases])
    assert trial.caught_by == dict.fromkeys(cases, Grade.WRONG)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_names_and_diagnoses_are_distinct(op):
    mutants = op.mutants()
    assert len({m.name for m in mutants}) == len({m.diagnosis for m in mutants}) == len(mutants) > 0
    for mutant in mutants:
        assert mutant.diagnosis.endswith(": harmless") == (mutant.grade in ("exact", "optimal"))
        assert "{" not in mutant.name + mutant.diagnosis


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_mutants_answer_any_inputs_and_change_nothing(op):
    for golden in drawn(op, 4):
        for array in (golden.inputs | golden.outputs).values():
            array.flags.writeable = False
        for mutant in OPS[op].mutants():
            verdict = judge(golden, answer(mutant, golden))
            assert verdict.grade.rank <= mutant.grade.rank, (mutant.name, verdict)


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


@pytest.mark.parametrize("flags", [[], ["--json"], ["--index"]])
def test_the_command_does_not_pass_when_no_mutant_ran(flags):
    result = CliRunner().invoke(main, ["mutants", "--op", "verify_conv", "--suite", "1", *flags])
    assert result.exit_code == 2
    assert "no mutants of verify_conv in suite 1" in result.output


def test_an_interrupted_command_leaves_no_earlier_pass(monkeypatch, tmp_path):
    def interrupt(golden):
        raise KeyboardInterrupt

    flags = "--json", str(path := tmp_path / "out.json")
    assert run(monkeypatch, BUG, *flags).exit_code == 0
    assert run(monkeypatch, replace(BUG, run=interrupt), *flags).exit_code == 130
    assert not json.loads(path.read_text())["passed"]
