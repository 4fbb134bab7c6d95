"""Proof that the suite catches bugs, and passes sound ports: every mutant on every case."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from kdtr.check.runner import size_of
from kdtr.fixtures.index_mutants import index_bugs, reach
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.verdict import Grade


@dataclass(frozen=True)
class Trial:
    mutant: Mutant
    caught_by: dict[str, Grade]  # each case whose grade is not `exact`

    @property
    def grade(self) -> Grade:
        return max(self.caught_by.values(), key=lambda grade: grade.rank, default=Grade.EXACT)

    @property
    def problem(self) -> str:
        """Why this is a failure of the suite or its judge, if it is one."""
        expected = self.mutant.grade
        if self.grade is expected:
            return ""
        if self.grade.rank < expected.rank:
            return f"survived: it is {self.grade} at worst, but should be {expected}"
        return f"graded too low: it is {self.grade}, but should be {expected}"


def answer(mutant: Mutant, golden: Golden) -> Arrays:
    with np.errstate(all="ignore"):  # overflow and NaN are what some mutants are about
        return mutant.run(golden)


def try_mutant(mutant: Mutant, goldens: Iterable[Golden], *, quick: bool = False) -> Trial:
    """Judge `mutant` as an outside port. If `quick`, stop at the first case that proves a bug."""
    is_bug = mutant.grade.rank > Grade.OPTIMAL.rank
    caught_by: dict[str, Grade] = {}
    for golden in goldens:
        grade = golden.op.judge(golden, answer(mutant, golden), False).grade
        if grade is not Grade.EXACT:
            caught_by[golden.name] = grade
        if quick and is_bug and grade.rank >= mutant.grade.rank:
            break
    return Trial(mutant, caught_by)


def try_index_mutants(goldens: Sequence[Golden], step: int = 1) -> Iterator[Trial]:
    """Every `step`-th index mutant of one op, each until a golden catches it."""
    goldens = sorted(goldens, key=size_of)
    for bug in islice(index_bugs(goldens[0].op, reach(goldens)), 0, None, step):
        trial = try_mutant(bug.mutant, filter(bug.applies, goldens), quick=True)
        if goldens[0].op.chance and trial.grade is Grade.VALID:  # a misread that adds no bias
            trial = replace(trial, mutant=replace(bug.mutant, grade=Grade.VALID))
        yield trial
