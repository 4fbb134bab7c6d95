"""Says where a fault lies without a mutant, from the op's declaration and the target's answers."""

from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic

import numpy as np

from kdtr.check.diagnosis import Evidence
from kdtr.check.locate.conditions import Condition, only_when
from kdtr.check.locate.facts import Facts, facts_of
from kdtr.check.locate.places import Errors, copied_row, errors_of, how, where
from kdtr.check.locate.plain import is_brief
from kdtr.check.locate.shrinking import Shrinker
from kdtr.check.matching import Answer
from kdtr.check.runner import EARLIER_CALL, Attempt, Location, Need, Result
from kdtr.check.settings import Settings
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.fixtures.op import Golden
from kdtr.fixtures.verdict import ROUNDING, Grade

_DIAGNOSIS_SECONDS = 4  # of an op's time, which shrinking leaves
MOST_SHRUNK = 2**25  # elements of a failure that is kept to be shrunk
_MOST_TRACED = 32  # of the smallest failures, in which a copy is traced


class _Seen:
    """A call. What it shows is worked out only after a failure, or before its arrays must go."""

    def __init__(self, made: Attempt, fails: bool, edited: str | None = None) -> None:
        self.result, self.fails = made.result, fails
        self.edited = edited  # for a call of the shrinker, what it changed in a failing case
        self.answer: Answer | None = None
        self.golden: Golden | None = made.golden
        if made.outputs is not None:
            result, made = made.result, made.without_nan or made
            self.golden = made.golden
            self.answer = Answer(
                made.golden,
                made.outputs or {},
                made.result.grade,
                kin=kin(result),
                symptom=result.symptom,
                borderline=result.borderline,
                is_unusual=result.unusual,
                is_probe=edited is not None,
            )

    @cached_property
    def errors(self) -> Errors | None:
        return errors_of(self.answer) if self.answer and self.fails else None

    @cached_property
    def facts(self) -> Facts:
        assert self.golden
        return facts_of(self.golden, self.errors.requests if self.errors else None)

    def release(self) -> None:
        _ = self.errors, self.facts
        self.answer = self.golden = None


@dataclass(frozen=True)
class Found:
    location: Location
    plain: Attempt | None  # a failure that is small enough to print
    is_shrunk: bool


def kin(result: Result) -> object:
    """The same for results of one op that a single bug is likely to cause."""
    if result.grade is Grade.ERROR or result.cause == ROUNDING:
        return result.symptom
    return result.grade is Grade.OPTIMAL, result.need, result.needed


class Locator:
    """Collects a target's calls on one op."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.evidence = Evidence()
        self._target, self._settings = target, settings
        self._seen: list[_Seen] = []
        self._holders: dict[Answer, _Seen] = {}
        self._smallest: dict[object, Attempt] = {}  # of each kin's worst failures

    @np.errstate(all="ignore")
    def add(self, made: Attempt, edited: str | None = None) -> Answer | None:
        """The answer to ask a diagnosis of, if it is kept."""
        result = made.result
        # The inputs do not explain an answer that a layout or stale state made.
        if result.grade is Grade.SKIPPED or result.need in (Need.KERNEL_CHECK, *EARLIER_CALL):
            return None
        self._seen.append(seen := _Seen(made, self._settings.fails(result), edited))
        if seen.fails and edited is None and result.size <= 4 * MOST_SHRUNK:
            rivals = self._smallest.get(kin(result), made), made
            self._smallest[kin(result)] = min(rivals, key=_plainness)
        if not (answer := seen.answer):
            seen.release()
            return None
        self._holders[answer] = seen
        for each in self.evidence.add(answer):
            self._holders.pop(each).release()
        return seen.answer

    @np.errstate(all="ignore")
    def locate(self, failure: Result, shrunk: Attempt | None = None) -> Found:
        """For the failures of its kin. Only the first to be asked about gets the plain case.

        `shrunk` stands in for the smallest of them.
        """
        if self.evidence.seconds_left <= 0:
            return Found(Location(), None, is_shrunk=False)
        with self.evidence.timed() as end:
            return self._located(failure, shrunk, end - _DIAGNOSIS_SECONDS)

    def _located(self, failure: Result, shrunk: Attempt | None, deadline: float) -> Found:
        start, plain = shrunk or self._smallest.pop(kin(failure), None), None
        if start and isinstance(self._target, ProcessTarget) and monotonic() < deadline:
            shrinker = Shrinker(self._target, self._settings, start, deadline)
            plain = shrinker.shrink()
            self._add_refutations(shrinker, start.result)
        own, passes = self._calls(failure)
        location = _location(own, passes)
        alike = [each for each in own if each.result.symptom == failure.symptom]
        if location == Location() and len(alike) < len(own):  # as when there are two bugs
            location = _location(alike, passes)
        shown = plain or (start if start and start.outputs and is_brief(start.golden) else None)
        # A row's indices mean something only in the case that is printed with them.
        answers = sorted(filter(None, (each.answer for each in own)), key=lambda each: each.size)
        first = [each for each in answers if each.golden.id == failure.id]
        if shown:
            first = [Answer(shown.golden, shown.outputs, failure.grade)] if shown.outputs else []
        copied = copied_row(first + answers[:_MOST_TRACED]) if first else ""
        return Found(replace(location, copied=copied), shown, is_shrunk=plain is not None)

    def _calls(self, like: Result) -> tuple[list[_Seen], list[_Seen]]:
        """The failures of its kin, and the passes."""
        own = [each for each in self._seen if each.fails and kin(each.result) == kin(like)]
        return own, [each for each in self._seen if not each.fails]

    def _add_refutations(self, shrinker: Shrinker, like: Result) -> None:
        """A failure that breaks a condition gives a weaker one, which is then tried in turn."""
        tried: set[str] = set()
        while True:
            while shrinker.calls:
                self._add_probe(*shrinker.calls.pop(0), like)
            own, passes = self._calls(like)
            if not (untried := [c for c in _conditions(own, passes)[0] if c.text not in tried]):
                return
            tried.add(untried[0].text)
            failed = sorted((x.result for x in own if x.edited is None), key=lambda x: x.size)
            shrinker.refute(untried[0], [each.case for each in failed])

    def _add_probe(self, edited: str, made: Attempt, like: Result) -> None:
        """A failure of another kind says nothing of this one."""
        if self._settings.fails(made.result):
            made = made.noting(need=like.need, needed=like.needed)
            if kin(made.result) != kin(like):
                return
        self.add(made, edited)


def _conditions(failures: list[_Seen], passes: list[_Seen]) -> tuple[list[Condition], str]:
    calls = [*failures, *passes]
    cases = [(each.facts, each.fails) for each in calls if each.edited is None]
    probes = [(each.facts, each.fails, each.edited) for each in calls if each.edited is not None]
    return only_when(cases, probes)


def _location(failures: list[_Seen], passes: list[_Seen]) -> Location:
    conditions, counts = _conditions(failures, passes)
    errors = [each.errors for each in failures if each.edited is None]
    probed = [each.errors for each in failures if each.edited is not None and each.errors]
    return Location(
        tuple(each.text for each in conditions),
        counts,
        where(list(filter(None, errors)), probed) if any(errors) else "",
        how(errors, probed),
    )


def _plainness(made: Attempt) -> tuple[int, bool, int]:
    return -made.result.grade.rank, made.result.borderline, made.result.size
