"""The standard goldens, made once for each test process. Tests must not change them."""

from functools import cache

from kdtr.fixtures.registry import OPS


@cache
def goldens(op, seed=0):
    """One op's goldens by case name."""
    return {case.name: OPS[op].generate(case, seed) for case in OPS[op].cases()}
