"""Names the known mistake, or harmless variation, that gives the same answers as a target.

On one case many mutants agree with a target by chance. So a mutant is named only if it also
accounts for the target's other answers, and no other mutant does so as well.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import process_time

import numpy as np

from kdtr.check.matching import Answer
from kdtr.fixtures.op import Arrays, Golden, Mutant, Op
from kdtr.fixtures.verdict import Grade

MOST_ELEMENTS = 2**22  # of a case's inputs and outputs; no mutant answers a larger one
MOST_REQUESTS = 2**12  # mutants loop over them in Python, however small each is
MOST_KEPT = 2**26  # elements of all the answers that are kept as evidence
SEARCH_SECONDS = 10  # of CPU time for one op, after which only the mutants found so far are tried
TRIAL_SECONDS = 2  # of CPU time, to weigh one mutant against the evidence
# A second bug may explain why a target fails unlike a mutant, but hardly why it passes.
PASS_WEIGHT = 4
HOPELESS = -16  # the support at which a mutant's trial ends early
FEW = 4  # among more answers of one grade than this, a single match may be chance


class Evidence:
    """A target's answers to one op. The more it has, the surer its diagnoses are."""

    def __init__(self) -> None:
        self._answers: list[Answer] = []  # the smallest first
        self._kept = 0
        self._support: dict[str, tuple[Mutant, int]] = {}
        self._searched = 0.0

    def add(self, golden: Golden, outputs: Arrays, grade: Grade) -> None:
        answer = Answer(golden, outputs, grade)
        if not _is_usable(answer):
            return
        if grade is Grade.EXACT:  # only the names count, so the arrays can go
            answer.outputs = {name: golden.outputs[name] for name in outputs}
        insort(self._answers, answer, key=lambda each: each.size)
        self._kept += answer.size
        while self._kept > MOST_KEPT:
            self._kept -= self._answers.pop().size
        self._support.clear()

    @np.errstate(all="ignore")
    def diagnose(self, golden: Golden, outputs: Arrays, passed: bool = False) -> tuple[str, ...]:
        """The one explanation of the conformed `outputs`, or none. Ask about small cases first."""
        kept = (each for each in self._answers if each.outputs is outputs)
        answer = next(kept, None) or _judged(golden, outputs)
        if answer.grade is Grade.EXACT or not _is_usable(answer):
            return ()
        known = [mutant for mutant, support in self._support.values() if support > 0]
        found = self._supported(answer, known) or self._supported(answer, self._search(answer))
        best = max((support for _, support in found), default=0)
        leaders = {mutant.diagnosis: mutant.grade for mutant, support in found if support == best}
        alike = sum(each.grade is answer.grade for each in self._answers)
        if len(leaders) != 1 or (best == 1 and alike > FEW):
            return ()
        ((words, grade),) = leaders.items()
        is_passing = passed or answer.grade is Grade.OPTIMAL
        return () if is_passing and grade is not answer.grade else (words,)

    def _search(self, answer: Answer) -> list[Mutant]:
        """The new mutants that match. Half a search could miss the true one, so it gives none."""
        found = []
        for mutant in _variants(answer.golden.op):
            if self._searched > SEARCH_SECONDS:
                return []
            start = process_time()
            if mutant.name not in self._support and _explains(mutant, answer):
                found.append(mutant)
            self._searched += process_time() - start
        return found

    def _supported(self, answer: Answer, mutants: Iterable[Mutant]) -> list[tuple[Mutant, int]]:
        matching = [mutant for mutant in mutants if _explains(mutant, answer)]
        for mutant in matching:
            if mutant.name not in self._support:
                self._support[mutant.name] = mutant, self._weigh(mutant, answer)
        weighed = (self._support[mutant.name] for mutant in matching)
        return [(mutant, support) for mutant, support in weighed if support > 0]

    def _weigh(self, mutant: Mutant, matched: Answer) -> int:
        """The answers that the mutant gives too, less those where it shows another fault."""
        support, deadline = 1, process_time() + TRIAL_SECONDS
        for answer in self._answers:
            if support <= HOPELESS or process_time() > deadline:
                break
            if answer is matched:
                continue
            if answer.matches(mutant):
                support += 1
            elif (grade := answer.grade_of(mutant)).rank > answer.grade.rank:
                support -= PASS_WEIGHT
            elif grade is not Grade.EXACT:
                support -= 1
        return support


def diagnose(golden: Golden, outputs: Arrays) -> list[str]:
    """The explanation of one answer, with no other to go by."""
    return list(Evidence().diagnose(golden, outputs))


def _judged(golden: Golden, outputs: Arrays) -> Answer:
    return Answer(golden, outputs, golden.op.judge(golden, outputs, False).grade)


def _is_usable(answer: Answer) -> bool:
    is_small = answer.size <= MOST_ELEMENTS and answer.golden.batch_size <= MOST_REQUESTS
    return is_small and answer.grade is not Grade.ERROR


def _explains(mutant: Mutant, answer: Answer) -> bool:
    """A mutant with a milder grade is left out, so that a failure is never called harmless."""
    return mutant.grade.rank >= answer.grade.rank and answer.matches(mutant)


def _variants(op: Op) -> Iterator[Mutant]:
    for mutant in op.mutants():
        for number, run in enumerate((mutant.run, *mutant.variants)):
            yield replace(mutant, name=f"{mutant.name}/{number}", run=run, variants=())
