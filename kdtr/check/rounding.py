"""Tells a small structural error from the 16-bit rounding that makes an answer `valid`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kdtr.check.runner import Attempt, Result, attempt
from kdtr.check.targets.base import Reply, Target
from kdtr.fixtures.op import Golden
from kdtr.fixtures.verdict import ROUNDING, Grade
from kdtr.spec.values import is_real


def retried_in_float32(made: Attempt, target: Target, call: Callable[[Golden], Reply]) -> Attempt:
    """`made`, as `wrong` if float32 inputs keep its error."""
    golden = made.golden
    if made.result.cause != ROUNDING:
        return made
    wide = {n: a.astype(np.float32) if is_real(a) else a for n, a in golden.inputs.items()}
    if any(isinstance(x[0], str) and "float32" not in x for x in golden.op.pins.values()):
        return made  # the port takes no float32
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
