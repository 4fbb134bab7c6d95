"""Sorts results into one group for each bug, as far as their causes and diagnoses can tell."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kdtr.check.runner import Result
from kdtr.fixtures.verdict import Grade

CONVINCING_SHARE = 1 / 4  # of the cases with one symptom, for a diagnosis to fit
_CONVINCING_COUNT = 3  # or this many of them
_MOST_DIAGNOSES = 3
_SLIGHT_SHARE = 1 / 10  # of the most probability mass that a group's cases lose


@dataclass(frozen=True)
class Group:
    results: list[Result]  # the one that shows the bug best comes first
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
    """A group's results need the same kind of input, and share a diagnosis or else a symptom."""
    by_symptom: dict[object, list[Result]] = {}
    for result in results:
        # An error's cause names its place in the port, which two ops may share.
        op = "" if result.grade is Grade.ERROR else result.op
        by_symptom.setdefault((op, result.symptom), []).append(result)
    by_bug: dict[object, list[Result]] = {}
    for symptom, members in by_symptom.items():
        while members:
            diagnosis, count = next(iter(explanations(members, results).items()), ("", 0))
            # One small case among many may fit a bug by chance.
            if count < _CONVINCING_COUNT and count <= len(members) * CONVINCING_SHARE:
                by_bug.setdefault(symptom, []).extend(members)
                break
            needs = members[0].need, members[0].needed
            explained = [each for each in members if diagnosis in each.diagnoses]
            by_bug.setdefault((diagnosis, needs), []).extend(explained)
            members = [each for each in members if diagnosis not in each.diagnoses]
    groups = [Group(_plainest_first(each), explanations(each, results)) for each in by_bug.values()]
    # What an engine would meet comes first.
    return sorted(groups, key=lambda group: (group.results[0].unusual, -len(group.results)))


def _plainest_first(results: list[Result]) -> list[Result]:
    """By grade and size. A slight loss comes late, or it would make a gross bug look like a nit."""
    slight = _SLIGHT_SHARE * max(result.mass_lost or 0 for result in results)
    return sorted(results, key=lambda r: (-r.grade.rank, (r.mass_lost or 0) < slight, r.size))


def _tally(results: Iterable[Result]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for result in results:
        tally.update(dict.fromkeys(result.diagnoses, result.examples))
    return tally
