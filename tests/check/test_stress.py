from dataclasses import dataclass, field, replace

import pytest
from checking import target_of
from hypothesis import strategies as st
from small_suite import draft
from standard_goldens import quick_strategies

from kdtr.check.examiner import Examiner
from kdtr.check.settings import Settings
from kdtr.check.stress import Finding, Sweep
from kdtr.container import encode
from kdtr.fixtures.op import keywords
from kdtr.fixtures.registry import OPS
from kdtr.porting import Unsupported


def op_with(**budgets):
    strategies = {name: each.map(draft) for name, each in budgets.items()}
    return replace(OPS["tree_build"], strategies=lambda: strategies, params=None)


@dataclass
class Recording:
    """The reference, but wrong whenever `is_wrong(budget, number of the call)` says so."""

    is_wrong: object = lambda budget, call: False
    seen: list = field(default_factory=list)
    builtin, log = False, ""
    ops = {"tree_build": []}  # noqa: RUF012

    def call(self, golden):
        op, inputs = golden.op.name, golden.inputs
        self.seen.append(encode(inputs))
        outputs = vars(OPS[op].reference(**keywords(inputs)))
        outputs["tokens"][0, 0] += self.is_wrong(inputs["budget"], len(self.seen))
        return outputs


def sweep(target, op, examples, **options):
    results = list(Sweep(Examiner(target, Settings("port.py")), op, **options).run(examples))
    if isinstance(results[0], Finding):
        return results[1:], (results[0].result, results[0].goldens[-1])
    return results, None


@pytest.mark.parametrize(("examples", "shares"), [(31, [11, 10, 10]), (2, [1, 1])])
def test_examples_are_spread_over_the_strategies(examples, shares):
    target = Recording()
    results, finding = sweep(target, op_with(**dict.fromkeys("abc", st.integers(0, 200))), examples)
    assert finding is None
    assert [result.examples for result in results if result.examples] == shares
    assert len(target.seen) == examples
    assert results[0].trivial == (shares[0] == 1)  # the first example has a budget of 0


def test_the_count_is_of_examples_that_really_ran():
    target = Recording()
    results, _ = sweep(target, op_with(a=st.just(1), b=st.sampled_from([2, 3])), 50)
    assert sum(result.examples for result in results) == len(target.seen) < 50


def test_options_that_the_target_lacks_are_not_drawn():
    target = Recording()
    (*ran, gap), _ = sweep(target, OPS["tree_build"], 70)
    assert sum(result.examples for result in ran) == len(set(target.seen)) == 70
    assert (gap.grade, gap.examples) == ("skipped", 0)
    assert gap.detail.endswith("min_score, pad_token, max_nodes")


def test_draws_that_need_a_lacking_option_are_drawn_again():
    takes = "temperature", "top_k"  # a temperature needs `uniform`
    target = target_of(OPS["target_pick"], lambda golden: golden.outputs, takes)
    op = replace(OPS["target_pick"], strategies=lambda: quick_strategies("target_pick"))
    results, _ = sweep(target, replace(op, params=None), 10)
    assert sum(result.examples for result in results if result.grade == "exact") == 10


def declining(most, wrong=None):
    def is_wrong(budget, call):
        if budget > most:
            raise Unsupported(f"a budget of {budget}")
        return budget == wrong

    return Recording(is_wrong)


@pytest.mark.slow
def test_only_distinct_examples_that_ran_fill_the_count():
    op = op_with(a=st.integers(500, 1000), b=st.sampled_from(range(1, 300)))
    (*ran, _, declined), _ = sweep(declining(40), op, 30)
    assert sum(result.examples for result in ran) == 30
    assert (declined.examples, declined.detail[:21]) == (0, "unsupported: a budget")
    assert sweep(declining(40, wrong=33), op, 40)[1][1].inputs["budget"] == 33
    assert "only 3 of 30" in sweep(declining(3), op, 30)[0][-1].detail


def test_the_seed_decides_the_examples():
    targets = Recording(), Recording(), Recording()
    for target, seed in zip(targets, (1, 1, 2), strict=True):
        sweep(target, op_with(a=st.integers(0, 200)), 10, seed=seed)
    assert targets[0].seen == targets[1].seen != targets[2].seen


def test_shrinking_ends_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr("kdtr.check.stress.SHRINK_SECONDS", 0)
    target = Recording(lambda budget, call: call >= 3)
    _, finding = sweep(target, op_with(a=st.integers(0, 200)), 50)
    assert finding is not None
    assert len(target.seen) == 6  # the third fails, as it is and sanitized, and is tried once more


def test_a_flaky_failure_is_still_a_failure():
    target = Recording(lambda budget, call: call == 5)
    _, (result, _) = sweep(target, op_with(a=st.integers(0, 200)), 50)
    assert result.grade == "wrong"
    assert "flaky" in result.detail


def test_a_failure_is_shrunk_and_only_then_diagnosed(monkeypatch):
    budgets = []

    def diagnose(evidence, answer, passed):
        budgets.append(int(answer.golden.inputs["budget"]))
        return ("the bug",)

    monkeypatch.setattr("kdtr.check.diagnosis.Evidence.diagnose", diagnose)
    target = Recording(lambda budget, call: budget >= 17)
    _, (result, golden) = sweep(target, op_with(a=st.integers(0, 200)), 50)
    assert (result.grade, result.id, result.diagnoses) == ("wrong", golden.id, ("the bug",))
    assert budgets == [golden.inputs["budget"]] == [17]
    assert "flaky" not in result.detail
