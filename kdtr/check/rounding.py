"""Tells a small structural error from the 16-bit rounding that makes an answer `valid`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kdtr.check.runner import Attempt, Result, attempt
from kdtr.check.targets.base import Reply, Target
from kdtr.fixtures.attention.companion import without_scores
from kdtr.fixtures.op import Golden
from kdtr.fixtures.verdict import ROUNDING, Grade
from kdtr.spec.values import is_real


def retried(made: Attempt, target: Target, call: Callable[[Golden], Reply]) -> Attempt:
    """`made`, as `wrong` if an error stays where 16-bit scores cannot cause one.

    Scores of 0 show which keys any port reads. Only float32 shows a small error in the scores.
    """
    golden, op = made.golden, made.golden.op
    if made.result.cause != ROUNDING:
        return made
    for inputs in without_scores(golden):
        level = op.golden(golden.name, golden.about, inputs)
        if (again := attempt(target, level, partial(call, level)).result).grade is Grade.WRONG:
            why = f"it fails too with scores of 0 and one-hot values ({again.detail})"
            return replace(made, result=_as_structural(made.result, why))
    if any(isinstance(x[0], str) and "float32" not in x for x in op.pins.values()):
        return made  # the port takes no float32
    wide = {n: a.astype(np.float32) if is_real(a) else a for n, a in golden.inputs.items()}
    again = attempt(target, golden, lambda: call(replace(golden, inputs=wide))).result
    if again.cause != ROUNDING:
        return made
    return replace(made, result=_as_structural(made.result, "it stays on float32 inputs"))


def regraded(results: list[Result]) -> list[Result]:
    """One op's results. Where most errors are too large for rounding, the small ones are not it."""
    gross = sum(r.grade is Grade.WRONG and not (r.need or r.also) for r in results)
    if gross <= sum(result.cause == ROUNDING for result in results):
        return results
    why = f"{gross:,} other cases have errors that no rounding explains"
    return [_as_structural(each, why) if each.cause == ROUNDING else each for each in results]


def _as_structural(result: Result, why: str) -> Result:
    detail = f"{result.detail}, but {why}"
    return replace(result, grade=Grade.WRONG, detail=detail, cause="output is out of tolerance")
