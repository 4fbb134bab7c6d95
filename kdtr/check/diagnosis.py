"""Names the known mistake, or harmless variation, that gives the same answers as a target.

On one case many mutants agree with a target by chance. So there is one rule: a mutant is named if
it accounts for every failure of a group and for the target's other answers.
Several that do so are named as alternatives.
"""

import re
from bisect import insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from time import monotonic

import numpy as np

from kdtr.check.matching import Answer
from kdtr.fixtures.input_mutants import input_mutants
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Op
from kdtr.fixtures.verdict import Grade

MOST_ELEMENTS = 2**22  # of a case's inputs and outputs; no mutant answers a larger one
MOST_REQUESTS = 2**12  # mutants loop over them in Python, however small each is
MOST_KEPT = 2**25  # elements of all the answers that are kept as evidence
MOST_NAMED = 3
SECONDS = 9  # by the clock, to locate and diagnose for one op; what is under way gets a tenth


class Evidence:
    """A target's answers to one op. The more it has, the surer its diagnoses are."""

    def __init__(self) -> None:
        self._answers: list[Answer] = []  # the smallest first
        self._kept = 0
        self._named: dict[object, dict[object, list[Mutant]]] = {}  # by kin, and then by symptom
        self._apart: set[tuple[Answer, str]] = set()  # failures that a named mutant does not have
        self.seconds_left: float = SECONDS

    @contextmanager
    def timed(self) -> Iterator[float]:
        """Gives the time at which the op's seconds run out, and takes those spent from them."""
        end = monotonic() + self.seconds_left
        try:
            yield end
        finally:
            self.seconds_left = end - monotonic()

    def add(self, answer: Answer) -> list[Answer]:
        """Returns the answers that are too large to keep, which may be this one."""
        if answer.size > MOST_ELEMENTS:
            return [answer]
        self._named.clear()
        insort(self._answers, answer, key=lambda each: each.size)
        self._kept += answer.size
        dropped = []
        while self._kept > MOST_KEPT:
            dropped.append(self._answers.pop())
            self._kept -= dropped[-1].size
        return dropped

    @np.errstate(all="ignore")
    def diagnose(self, answer: Answer | None, passed: bool = False) -> tuple[str, ...]:
        """The explanation of the group that `answer` is in, or none."""
        if answer is None or not answer.is_flawed:
            return ()
        if answer.is_unusual:  # an unknown bug that ordinary cases show may be behind this too
            bugs = (each for each in self._answers if each.grade in (Grade.VALID, Grade.WRONG))
            bug = next((each for each in bugs if not each.is_unusual), None)
            if bug and not self._explained(bug.kin):
                return ()
        mutants = self._explained(answer.kin).get(answer.symptom, [])
        mutants = [each for each in mutants if (answer, each.name) not in self._apart]
        # An answer that passes is never told of a bug that could fail it.
        is_passing = passed or answer.grade is Grade.OPTIMAL
        if not mutants or (is_passing and any(each.grade is not answer.grade for each in mutants)):
            return ()
        return _worded(list(dict.fromkeys(each.diagnosis for each in mutants)), answer)

    def smallest(self, symptom: object) -> Answer | None:
        """To stand in for an answer that was too large to keep."""
        return next((each for each in self._answers if each.symptom == symptom), None)

    def _explained(self, kin: object) -> dict[object, list[Mutant]]:
        """One bug may have several symptoms, so they are first tried as one group."""
        if kin not in self._named:
            flawed = [each for each in self._answers if each.kin == kin and each.is_flawed]
            groups: dict[object, list[Answer]] = {}
            for each in flawed:
                groups.setdefault(each.symptom, []).append(each)
            named = self._named[kin] = {}
            if whole := self._culprits(flawed):
                named |= dict.fromkeys(groups, whole)
            elif len(groups) > 1:
                for group in sorted(groups.values(), key=len, reverse=True):
                    # An unknown bug may look like a known one in a few of its cases.
                    if not (mutants := self._culprits(group)):
                        break
                    named[group[0].symptom] = mutants
        return self._named[kin]

    def _culprits(self, group: list[Answer]) -> list[Mutant]:
        """A listed mutant says more than an edit of the inputs, so it comes first."""
        if not (group := list(filter(_is_quick, group))):
            return []
        op = group[0].golden.op
        known = [each for named in self._named.values() for each in chain(*named.values())]
        edits = input_mutants(op) if group[0].grade is not Grade.OPTIMAL else ()
        with self.timed() as end:
            for mutants in known, _variants(op), edits:
                if fitting := self._fitting(mutants, group, end):
                    return fitting
        return []

    def _fitting(self, mutants: Iterable[Mutant], group: list[Answer], end: float) -> list[Mutant]:
        """Those that no answer rules out. The smallest answers are tried first, until `end`.

        By then half of the cases must have had their say.
        """
        worst = max(each.grade.rank for each in group)
        plain = _with_fewest_options(group)
        first = next((each for each in plain if each.shows_fault), plain[0])
        fitting = []
        for mutant in mutants:
            if monotonic() > end:  # half a search could miss the true one
                return []
            # A mutant with a milder grade is left out, so that a failure is never called harmless.
            if mutant.grade.rank >= worst and first.matches(mutant):
                fitting.append(mutant)
        others = set(group) - set(plain)
        # Failures rule out the most, so the smallest of them go ahead of the passes.
        answers = [*plain[:8], *filter(_is_quick, self._answers)]
        for done, answer in enumerate(answers):
            if not fitting or monotonic() > end:
                untried = sum(not each.is_probe for each in answers[done:])
                is_tested = 2 * untried <= sum(not each.is_probe for each in answers)
                return fitting if is_tested else []
            if answer in others:
                self._apart |= {(answer, m.name) for m in fitting if not answer.is_failed_by(m)}
            elif answer in plain:
                fitting = list(filter(answer.is_accounted_for, fitting))
            else:
                fitting = [each for each in fitting if not answer.refutes(each, first.kin)]
        return fitting


def _worded(found: list[str], answer: Answer) -> tuple[str, ...]:
    """Of many that fit, only those about an argument that the verdict names are worth reading."""
    shown, golden = found, answer.golden
    if len(found) > MOST_NAMED:
        cause = golden.op.judge(golden, answer.outputs, False).cause
        named = golden.inputs.keys() & cause.split()
        shown = [each for each in found if named.intersection(re.findall(r"\w+", each))]
    if len(found) == 1 or not 0 < len(shown) <= MOST_NAMED:
        return tuple(found) * (len(found) == 1)
    rest = [f"one of {len(found) - len(shown)} others"] * (shown != found)
    return (f"one of these, which the cases do not tell apart: {'; or '.join(shown + rest)}",)


def _with_fewest_options(group: list[Answer]) -> list[Answer]:
    """Those that a mutant must match. A mistake can combine with an option in several ways.

    So a failure with further options is in the mutant's group if the mutant fails there too.
    """
    if group[0].grade is Grade.OPTIMAL:
        return group
    given = {frozenset(each.golden.inputs) for each in group if not each.is_probe}
    return [each for each in group if not any(other < each.golden.inputs.keys() for other in given)]


def _is_quick(answer: Answer) -> bool:
    return answer.golden.batch_size <= MOST_REQUESTS


def _variants(op: Op) -> Iterator[Mutant]:
    for mutant in op.mutants():
        for number, run in enumerate((mutant.run, *mutant.variants)):
            yield replace(mutant, name=f"{mutant.name}/{number}", run=run, variants=())
