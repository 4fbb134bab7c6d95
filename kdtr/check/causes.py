"""Sorts results into one group for each bug, as far as their causes and diagnoses can tell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kdtr.check.runner import Location, Result
from kdtr.fixtures.verdict import Grade

_SLIGHT_SHARE = 1 / 10  # of the most probability mass that a group's cases lose


@dataclass(frozen=True)
class Group:
    results: list[Result]  # the one that shows the bug best comes first

    @property
    def diagnoses(self) -> dict[str, int]:
        return explanations(self.results)

    @property
    def location(self) -> Location:
        """The one with a plain case, or else the first."""
        found = filter(None, (each.location for each in self.results))
        return max(found, key=lambda each: bool(each.plain), default=Location())


def explanations(results: Sequence[Result]) -> dict[str, int]:
    """The diagnoses of these results, each with the number of cases that have it."""
    tally: Counter[str] = Counter()
    for result in results:
        tally.update(dict.fromkeys(result.diagnoses, result.examples))
    return dict(tally)


def group_by_cause(results: Sequence[Result]) -> list[Group]:
    """A group's results need the same kind of input, and share a diagnosis or else a symptom."""
    by_bug: dict[object, list[Result]] = {}
    for result in results:
        # An error's cause names its place in the port, which two ops may share.
        symptom = "" if result.grade is Grade.ERROR else result.op, result.symptom
        bug = (result.diagnoses, result.need, result.needed) if result.diagnoses else symptom
        by_bug.setdefault(bug, []).append(result)
    groups = [Group(_plainest_first(each)) for each in by_bug.values()]
    # What an engine would meet comes first.
    return sorted(groups, key=lambda group: (group.results[0].unusual, -len(group.results)))


def _plainest_first(results: list[Result]) -> list[Result]:
    """By grade and size. A slight loss comes late, or it would make a gross bug look like a nit."""
    slight = _SLIGHT_SHARE * max(result.mass_lost or 0 for result in results)
    return sorted(results, key=lambda r: (-r.grade.rank, (r.mass_lost or 0) < slight, r.size))
