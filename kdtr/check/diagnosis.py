"""Names the known mistake, or harmless variation, that gives the same answers as a target.

On one case many mutants agree with a target by chance. So a mutant is named only if it also
accounts for the target's other answers, and no other mutant does so as well.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from time import process_time

import numpy as np

from kdtr.check.matching import Answer
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Arrays, Golden, Op
from kdtr.fixtures.verdict import Grade

MOST_ELEMENTS = 2**22  # of a case's inputs and outputs; no mutant answers a larger one
MOST_REQUESTS = 2**12  # mutants loop over them in Python, however small each is
MOST_KEPT = 2**25  # elements of all the answers that are kept as evidence
SEARCH_SECONDS = 10  # of CPU time for one op, after which only the mutants found so far are tried
TRIAL_SECONDS = 2  # of CPU time, to weigh one mutant against the evidence
# A second bug may explain why a target fails unlike a mutant, but hardly why it passes.
PASS_WEIGHT = 4
# A mutant with a bound, such as 256, also matches a port whose bound is lower, on the larger cases.
LEAST_BOUND = 4  # below this, there is hardly a lower one
HOPELESS = -16  # the support at which a mutant's trial ends early
RULED_OUT = -(2**30)
FEW = 4  # among more answers of one grade than this, a single match may be chance


@dataclass
class _Suspect:
    """A mutant that has matched an answer, and the vote of each answer that it was tried on."""

    mutant: Mutant
    votes: dict[int, int] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def support(self) -> int:
        return sum(self.votes.values())

    def weigh(self, answers: Iterable[tuple[int, Answer]]) -> None:
        support = self.support
        for number, answer in answers:
            if support <= HOPELESS or self.seconds > TRIAL_SECONDS:
                return
            if number not in self.votes:
                start = process_time()
                self.votes[number] = self._vote(answer)
                support += self.votes[number]
                self.seconds += process_time() - start

    def _vote(self, answer: Answer) -> int:
        """For, if the mutant gives this answer; against, if it shows a fault that differs."""
        if answer.matches(self.mutant):
            return 1
        verdict = answer.verdict_on(self.mutant)
        if verdict.grade.rank > answer.golden.op.pass_line.rank:
            # Luck may get a target past a borderline case.
            is_worse = verdict.grade.rank > answer.grade.rank and not verdict.borderline
            return -PASS_WEIGHT if is_worse else -1
        is_missed = answer.grade is self.mutant.grade and answer.grade.rank > Grade.OPTIMAL.rank
        if is_missed and (self.mutant.bound or 0) >= LEAST_BOUND:
            return RULED_OUT
        # Frequencies that are alike prove less than equal outputs, so a miss counts against them.
        return -1 if is_missed and answer.golden.op.chance else 0


class Evidence:
    """A target's answers to one op. The more it has, the surer its diagnoses are."""

    def __init__(self) -> None:
        self._answers: list[tuple[int, Answer]] = []  # numbered, the smallest first
        self._numbers = count()
        self._kept = 0
        self._suspects: dict[str, _Suspect] = {}
        self._searched = 0.0

    def add(self, golden: Golden, outputs: Arrays, grade: Grade) -> Answer | None:
        """The answer, to ask about later, unless it is one that gets no diagnosis."""
        if grade is Grade.EXACT:  # only the names count, so the target's arrays can go
            outputs = {name: golden.outputs[name] for name in outputs}
        answer = Answer(golden, outputs, grade)
        if grade is Grade.ERROR or answer.size > MOST_ELEMENTS or golden.batch_size > MOST_REQUESTS:
            return None
        insort(self._answers, (next(self._numbers), answer), key=lambda each: each[1].size)
        self._kept += answer.size
        while self._kept > MOST_KEPT:
            self._kept -= self._answers.pop()[1].size
        return None if grade.rank <= golden.op.pass_line.rank else answer

    @np.errstate(all="ignore")
    def diagnose(self, answer: Answer | None, passed: bool = False) -> tuple[str, ...]:
        """The one explanation of `answer`, or none. Asking about small cases first is quicker."""
        if answer is None:
            return ()
        known = [each.mutant for each in self._suspects.values() if each.support > 0]
        found = self._supported(answer, known) or self._supported(answer, self._search(answer))
        best = max((each.support for each in found), default=0)
        leaders = {each.mutant.diagnosis: each.mutant for each in found if each.support == best}
        alike = sum(each.grade is answer.grade for _, each in self._answers)
        if len(leaders) != 1 or (best == 1 and alike > FEW):
            return ()
        # The true mutant's own draws may miss a case, which must not go to the runner-up.
        if answer.golden.op.chance and any(each.support > best for each in self._suspects.values()):
            return ()
        (mutant,) = leaders.values()
        # An answer that passes is never told of a bug that could fail it.
        is_passing = passed or answer.grade is Grade.OPTIMAL
        return () if is_passing and mutant.grade is not answer.grade else (mutant.diagnosis,)

    def _search(self, answer: Answer) -> list[Mutant]:
        """The mutants that match. Half a search could miss the true one, so it gives none."""
        found = []
        for mutant in _variants(answer.golden.op):
            if self._searched > SEARCH_SECONDS:
                return []
            start, suspect = process_time(), self._suspects.get(mutant.name)
            if not (suspect and suspect.support <= HOPELESS) and _explains(mutant, answer):
                found.append(mutant)
            self._searched += process_time() - start
        return found

    def _supported(self, answer: Answer, mutants: Iterable[Mutant]) -> list[_Suspect]:
        matching = (mutant for mutant in mutants if _explains(mutant, answer))
        suspects = [self._suspects.setdefault(each.name, _Suspect(each)) for each in matching]
        for suspect in suspects:
            # This answer votes first, since time may run out before the larger cases' turn.
            suspect.weigh(sorted(self._answers, key=lambda each: each[1] is not answer))
        return [suspect for suspect in suspects if suspect.support > 0]


def _explains(mutant: Mutant, answer: Answer) -> bool:
    """A mutant with a milder grade is left out, so that a failure is never called harmless."""
    return mutant.grade.rank >= answer.grade.rank and answer.matches(mutant)


def _variants(op: Op) -> Iterator[Mutant]:
    for mutant in op.mutants():
        for number, run in enumerate((mutant.run, *mutant.variants)):
            yield replace(mutant, name=f"{mutant.name}/{number}", run=run, variants=())
