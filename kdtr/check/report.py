"""What a whole run amounts to: its failures, its exit status and the JSON report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from kdtr import __version__
from kdtr.check.causes import Group, group_by_cause
from kdtr.check.formatting import describe_need
from kdtr.check.runner import DECLINED, MISSING_OP, NO_VERDICT, Result, not_taken, unknown_names
from kdtr.check.selection import matches
from kdtr.check.settings import PASS_LINES, Settings
from kdtr.check.targets.saved import UNREAD
from kdtr.files import json_bytes
from kdtr.fixtures.coerce import some_of
from kdtr.fixtures.registry import known_ops
from kdtr.fixtures.verdict import Grade

PASSED, FAILED, UNJUDGED = 0, 1, 2
SKIP = "skip"
_NOT_REPORTED = "need", "needed", "lacks", "trivial", "rules", "dropped", "traits", "location"
_ALL_DECLINED = (
    "the port has it, but declined every case that is not trivial. "
    "Give its sizes and types with --pin, make a case that it takes with `kdtr gen --from`, "
    "or choose other ops with --op"
)


class Problem(NamedTuple):
    """Something other than a failed case that keeps a run from passing."""

    status: int
    name: str  # of its test in a JUnit report
    message: str


@dataclass
class Report:
    settings: Settings
    named_ops: Sequence[str] = ()  # these must run, because the user asked for them by name
    results: list[Result] = field(default_factory=list)
    error: str = ""  # why the run did not finish
    expected_failures: Sequence[str] = ()  # ids and globs
    unmatched: Sequence[str] = ()  # those of them that match no case, selected or not
    target_ops: Sequence[str] = ()
    stopped_early: bool = False  # at a failure, so that nothing is known of the rest
    exit_first: bool = False  # -x
    not_run: int = 0  # the cases of the target's ops that -x kept from running

    def is_expected(self, result: Result) -> bool:
        return any(matches(result.id, entry) for entry in self.expected_failures)

    def is_failure(self, result: Result) -> bool:
        return self.settings.fails(result) and not self.is_expected(result)

    @property
    def ran(self) -> list[Result]:
        return [result for result in self.results if result.grade is not Grade.SKIPPED]

    @property
    def judged(self) -> list[Result]:
        return [result for result in self.ran if not self._unread(result)]

    @property
    def passes(self) -> list[Result]:
        return list(filter(self.settings.passes, self.results))

    @property
    def failures(self) -> list[Result]:
        """Those that nobody expected."""
        return list(filter(self.is_failure, self.results))

    @property
    def excused(self) -> list[Result]:
        return [r for r in self.results if self.settings.fails(r) and self.is_expected(r)]

    @property
    def pins(self) -> list[str]:
        """Those of the run, and those that stored goldens were made around."""
        return sorted({pin for result in self.results for pin in result.pins})

    @property
    def groups(self) -> list[Group]:
        return group_by_cause(self.failures)

    @property
    def passing_flags(self) -> list[str]:
        """Each `--rule`, and the strictest `--require`, under which no case would fail."""
        if not (failures := self.failures) or self.stopped_early:
            return []
        rules = (rule for rule in failures[0].rules if all(rule in r.rules for r in failures))
        others = (replace(self.settings, require=grade) for grade in PASS_LINES)
        grades = [each.require for each in others if not any(map(each.fails, failures))]
        return [*(f"--rule {r}" for r in rules), *(f"--require {each}" for each in grades[:1])]

    @property
    def stale(self) -> dict[str, str]:
        """The expected failures that no longer hold, each with the reason."""
        stale = dict.fromkeys(self.unmatched, "it matches no case")
        passed = [result.id for result in self.passes]
        for entry in self.expected_failures:
            if ids := [each for each in passed if matches(each, entry)]:
                stale[entry] = f"{some_of(ids, 1)} passed"
        return stale

    @property
    def ops_not_run(self) -> list[str]:
        ran = {result.op for result in self.ran}
        return [op for op in self.named_ops if op not in ran]

    @property
    def unknown_ops(self) -> tuple[str, ...]:
        return unknown_names("op", self.target_ops, known_ops())

    @property
    def ops_unjudged(self) -> list[str]:
        """Those of the target's ops whose cases all went unjudged, apart from trivial ones."""
        judged = {result.op for result in self.judged if not result.trivial}
        judged |= {result.op for result in self.failures}
        missed = (r.op for r in self.results if r.grade is Grade.SKIPPED or self._unread(r))
        return [op for op in dict.fromkeys(missed) if op in self.target_ops and op not in judged]

    @property
    def gaps(self) -> dict[str, list[str]]:
        """What went unchecked in the ops that the target has, by kind. `--strict` allows none."""
        gaps = {"unknown name": list(self.unknown_ops)}
        for result in self.results:
            is_skip = result.grade is Grade.SKIPPED and result.cause not in (MISSING_OP, NO_VERDICT)
            dropped = result.dropped and [not_taken(known_ops()[result.op], result.dropped)]
            kinds = {
                SKIP: [*[result.detail] * is_skip, *dropped],
                "missing answer": [result.case] * self._unread(result),
                "unchecked output": result.unchecked,
                "unknown name": result.unknown,
                "untried kernel check": result.untried,
            }
            for kind, found in kinds.items():
                gaps.setdefault(kind, []).extend(f"{result.op}: {each}" for each in found)
        return {kind: list(dict.fromkeys(found)) for kind, found in gaps.items() if found}

    def _unread(self, result: Result) -> bool:
        """An expected failure may cover the lack of an answer, but then nothing was judged."""
        return result.cause in UNREAD and self.is_expected(result)

    @property
    def problems(self) -> list[Problem]:
        if self.error:
            return [Problem(UNJUDGED, "run", self.error)]
        failing = {f"--op {op}": f"no case ran for --op {op}" for op in self.ops_not_run}
        if self.not_run:
            failing["-x"] = f"-x cut the run short at its first failure: {self.not_run:,} not run"
        for entry, why in self.stale.items():
            name = f"expected failure {entry}"
            failing[name] = f"stale {name}: {why}; remove or narrow the entry"
        for kind, found in self.gaps.items() if self.settings.strict else ():
            failing[f"--strict {kind}"] = f"--strict allows no {kind}: {some_of(found, 1)}"
        problems = [Problem(FAILED, *each) for each in failing.items()]
        problems += [Problem(UNJUDGED, *each) for each in self.no_verdict.items()]
        return problems if problems or self.judged else [Problem(UNJUDGED, "run", "no case ran")]

    @property
    def no_verdict(self) -> dict[str, str]:
        """The ops that can neither pass nor fail, each with a message."""
        reasons = {r.op: r.detail for r in self.results if r.cause == NO_VERDICT}
        declined = {result.op for result in self.results if result.cause == DECLINED}
        reasons |= {op: _ALL_DECLINED for op in self.ops_unjudged if op in declined}
        return {op: f"{op} was not judged: {why}" for op, why in reasons.items()}

    @property
    def status(self) -> int:
        if self.error or not self.results:
            return UNJUDGED
        return FAILED if self.failures else min((p.status for p in self.problems), default=PASSED)


def to_json(report: Report) -> bytes:
    settings = report.settings
    losses = [result.mass_lost for result in report.results if result.mass_lost is not None]
    content = {
        "passed": report.status == PASSED,
        "status": report.status,
        "error": report.error,
        "version": __version__,
        "target": settings.target,
        "require": settings.pass_line,
        "max_mass_lost": settings.max_mass_lost,
        "profile": settings.profile,
        "pins": report.pins,
        "strict": settings.strict,
        "gaps": report.gaps,
        "counts": {
            grade: sum(result.examples for result in report.results if result.grade is grade)
            for grade in Grade
        },
        "mass_lost": max(losses, default=None),
        "ops_not_run": report.ops_not_run,
        "not_run": report.not_run,
        "stale": report.stale,
        "groups": [
            {
                "cases": [result.id for result in group.results],
                "diagnoses": group.diagnoses,
                "only_when": group.location.only_when,
                "where": "; ".join(filter(None, (group.location.where, group.location.copied)))
                or None,
            }
            for group in report.groups
        ],
        "cases": [
            {
                "id": result.id,
                **{key: each for key, each in asdict(result).items() if key not in _NOT_REPORTED},
                "needs": describe_need(result),
                "unusual": result.unusual,
                "expected_failure": report.is_expected(result),
            }
            for result in report.results
        ],
    }
    return json_bytes(content)
