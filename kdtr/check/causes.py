"""Sorts results into one group for each bug, as far as their causes and diagnoses can tell."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kdtr.check.runner import Result

_MOST_DIAGNOSES = 3


@dataclass(frozen=True)
class Group:
    results: list[Result]  # the smallest first
    diagnoses: dict[str, int]  # with the number of results that each fits


def explanations(results: Sequence[Result], run: Sequence[Result] = ()) -> dict[str, int]:
    """The diagnoses that fit the most results, with that number. The whole `run` breaks ties.

    A small case fits many bugs by chance, but only the real one fits the other cases too.
    """
    here, anywhere = _tally(results), _tally(run)
    scores = {diagnosis: (count, anywhere[diagnosis]) for diagnosis, count in here.items()}
    best = max(scores.values(), default=None)
    leaders = [diagnosis for diagnosis, score in scores.items() if score == best]
    return {diagnosis: here[diagnosis] for diagnosis in leaders[:_MOST_DIAGNOSES]}


def group_by_cause(results: Sequence[Result]) -> list[Group]:
    """Results of one cause stay together, and so do causes that one diagnosis wholly explains."""
    by_cause: dict[object, list[Result]] = {}
    for result in results:
        by_cause.setdefault((result.grade, result.cause), []).append(result)
    by_bug: dict[object, list[Result]] = {}
    for cause, members in by_cause.items():
        whole = [each for each, n in explanations(members, results).items() if n == len(members)]
        by_bug.setdefault(whole[0] if whole else cause, []).extend(members)
    groups = [
        Group(sorted(members, key=lambda result: result.size), explanations(members, results))
        for members in by_bug.values()
    ]
    return sorted(groups, key=lambda group: -len(group.results))


def _tally(results: Iterable[Result]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for result in results:
        tally.update(dict.fromkeys(result.diagnoses, result.examples))
    return tally
