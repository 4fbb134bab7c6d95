"""What a whole run amounts to: the pass line, the exit status and the JSON report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from kdtr import __version__
from kdtr.check.causes import Group, group_by_cause
from kdtr.check.runner import DECLINED, MISSING_OP, Result
from kdtr.check.selection import matches
from kdtr.files import json_bytes
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade

PASSED, FAILED, UNJUDGED = 0, 1, 2
PASS_LINES = ("exact", "optimal", "valid")  # best first
SKIP = "skip"
_NOT_REPORTED = "lacks", "remarks", "trivial"  # fields of a result


@dataclass
class Report:
    target: str
    require: str
    named_ops: Sequence[str] = ()  # these must run, because the user asked for them by name
    results: list[Result] = field(default_factory=list)
    error: str = ""  # why the run did not finish
    expected_failures: Sequence[str] = ()  # ids and globs
    unmatched: Sequence[str] = ()  # those of them that match no case, selected or not
    max_mass_lost: float | None = None
    profile: str = "full"
    strict: bool = False
    target_ops: Sequence[str] = ()
    unknown_ops: Sequence[str] = ()  # the target's, that kdtr doesn't know
    stopped_early: bool = False  # at a failure, so that nothing is known of the rest

    def fails(self, result: Result) -> bool:
        """Whether it ran and is below the pass line, expectedly or not."""
        if self.max_mass_lost is not None and (result.mass_lost or 0) > self.max_mass_lost:
            return True
        accepted = PASS_LINES[: PASS_LINES.index(self.require) + 1]
        if (op := known_ops().get(result.op)) and result.grade.rank <= op.pass_line.rank:
            return False
        return result.grade is not Grade.SKIPPED and result.grade not in accepted

    def is_expected(self, result: Result) -> bool:
        return any(matches(result.id, entry) for entry in self.expected_failures)

    @property
    def ran(self) -> list[Result]:
        return [result for result in self.results if result.grade is not Grade.SKIPPED]

    @property
    def passes(self) -> list[Result]:
        return [result for result in self.ran if not self.fails(result)]

    @property
    def failures(self) -> list[Result]:
        """Those that nobody expected."""
        return [each for each in self.results if self.fails(each) and not self.is_expected(each)]

    @property
    def excused(self) -> list[Result]:
        return [each for each in self.results if self.fails(each) and self.is_expected(each)]

    @property
    def groups(self) -> list[Group]:
        return group_by_cause(self.failures)

    @property
    def stale(self) -> dict[str, str]:
        """The expected failures that no longer hold, each with the reason."""
        stale = dict.fromkeys(self.unmatched, "it matches no case")
        passed = [result.id for result in self.passes]
        for entry in self.expected_failures:
            if ids := [each for each in passed if matches(each, entry)]:
                more = f" and {len(ids) - 1} more" if ids[1:] else ""
                stale[entry] = f"{ids[0]}{more} passed"
        return stale

    @property
    def ops_not_run(self) -> list[str]:
        ran = {result.op for result in self.ran}
        return [op for op in self.named_ops if op not in ran]

    @property
    def ops_declined(self) -> list[str]:
        """Those that the target claims, but of which it declined all but trivial cases."""
        exercised = {result.op for result in self.ran if not result.trivial}
        declined = (result.op for result in self.results if result.cause == DECLINED)
        return [op for op in dict.fromkeys(declined) if op not in exercised]

    @property
    def gaps(self) -> dict[str, list[str]]:
        """What went unchecked in the ops that the target has, by kind. `strict` allows none."""
        gaps = {"unknown name": dict.fromkeys(self.unknown_ops)}
        for result in self.results:
            for kind, each in gaps_of(result):
                gaps.setdefault(kind, {})[each] = None
        return {kind: list(found) for kind, found in gaps.items() if found}

    @property
    def fails_only_on_unusual_input(self) -> bool:
        failed = [result for result in self.results if self.fails(result)]
        only = bool(failed and self.passes) and all(result.unusual for result in failed)
        return only and not self.stopped_early

    @property
    def status(self) -> int:
        if self.error or not self.results:
            return UNJUDGED
        if self.ops_not_run or self.failures or self.stale or (self.strict and self.gaps):
            return FAILED
        return PASSED if self.ran and not self.ops_declined else UNJUDGED


def describe_declined(op: str) -> str:
    return (
        f"{op} was not judged: the target claims it, but declined every case that is not trivial. "
        "Make one that it takes with `kdtr gen --from`, or choose other ops with --op"
    )


def gaps_of(result: Result) -> list[tuple[str, str]]:
    """The kind and the name of each thing that went unchecked."""
    is_skipped = result.grade is Grade.SKIPPED and result.cause != MISSING_OP
    kinds = {
        SKIP: [result.detail] * is_skipped,
        "unchecked output": result.unchecked,
        "unknown name": result.unknown,
        "untried kernel check": result.untried,
    }
    return [(kind, f"{result.op}: {each}") for kind, found in kinds.items() for each in found]


def to_json(report: Report) -> bytes:
    losses = [result.mass_lost for result in report.results if result.mass_lost is not None]
    content = {
        "passed": report.status == PASSED,
        "status": report.status,
        "error": report.error,
        "version": __version__,
        "target": report.target,
        "require": report.require,
        "max_mass_lost": report.max_mass_lost,
        "profile": report.profile,
        "strict": report.strict,
        "gaps": report.gaps,
        "counts": {
            grade: sum(result.examples for result in report.results if result.grade is grade)
            for grade in Grade
        },
        "mass_lost": max(losses, default=None),
        "ops_not_run": report.ops_not_run,
        "stale": report.stale,
        "groups": [
            {"cases": [result.id for result in group.results], "diagnoses": group.diagnoses}
            for group in report.groups
        ],
        "cases": [
            {
                "id": result.id,
                **{key: each for key, each in asdict(result).items() if key not in _NOT_REPORTED},
                "expected_failure": report.is_expected(result),
            }
            for result in report.results
        ],
    }
    return json_bytes(content)
