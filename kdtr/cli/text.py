"""Text for people: the lines of a report."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kdtr.check.causes import CONVINCING_SHARE, Group, explanations
from kdtr.check.formatting import describe_result
from kdtr.check.report import FAILED, PASSED, SKIP, Report, describe_declined
from kdtr.check.runner import MISSING_OP, Result, not_taken
from kdtr.fixtures.verdict import Grade, percent

_MOST_LISTED = 4


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def describe_group(group: Group) -> str:
    """The smallest failure in full, and the names of some others."""
    smallest, *others = group.results
    text = describe_result(smallest, _fits(group.diagnoses, group.results, "case"))
    if others:
        is_one_bug = len(group.results) in group.diagnoses.values()
        more = f"{'likewise' if is_one_bug else 'the same symptom in'} {len(others):,} more"
        text += f"\n{more} case{'s' * (len(others) > 1)} (-v shows all): {_listed(others)}"
    return text


def _fits(diagnoses: dict[str, int], results: list[Result], noun: str) -> list[str]:
    total = _total(results)

    def fit(count: int) -> str:
        if count < total * CONVINCING_SHARE:
            return f" (fits only {count:,} of {counted(total, noun)}, so perhaps by chance)"
        return "" if total == 1 else f" (fits {count:,} of {counted(total, noun)})"

    return [diagnosis + fit(count) for diagnosis, count in diagnoses.items()]


def _listed(results: list[Result]) -> str:
    more = ", ..." if len(results) > _MOST_LISTED else ""
    return ", ".join(result.id for result in results[:_MOST_LISTED]) + more


def summary(report: Report, noun: str) -> Iterator[str]:
    """The ops that did not run, why passes were not exact, and how expected failures fared."""
    if absent := dict.fromkeys(r.op for r in report.results if r.cause == MISSING_OP):
        yield f"not run, because the target has no such op: {', '.join(absent)}"
    yield from map(describe_declined, report.ops_declined)
    for name in report.unknown_ops:
        yield f"unknown {name}"
    for grade in Grade.OPTIMAL, Grade.VALID:
        passes = [result for result in report.passes if result.grade is grade]
        if found := explanations(passes, report.results):
            lines = (f"diagnosis: {each}" for each in _fits(found, passes, noun))
            yield "\n".join([f"passed as {grade}, though not exact", *lines])
    if report.excused:
        yield f"failed as expected: {_listed(report.excused)}"
    for entry, why in report.stale.items():
        yield f"stale expected failure {entry}: {why}; remove or narrow the entry"


def describe_ops(report: Report, ops: Iterable[str], noun: str) -> Iterator[str]:
    """The counts of each of these ops that the target has."""
    for op in dict.fromkeys(ops):
        if results := [r for r in report.results if r.op == op and r.cause != MISSING_OP]:
            yield _describe_op(op, results, noun)


def _describe_op(op: str, results: list[Result], noun: str) -> str:
    grades: Counter[Grade] = Counter()
    for result in results:
        grades[result.grade] += result.examples
    counts = ", ".join(f"{grades[grade]:,} {grade}" for grade in Grade if grades[grade])
    lines = [f"{op}: {counts}"]
    worst = max(results, key=lambda result: result.mass_lost or 0)
    if worst.mass_lost:
        most = percent(worst.mass_lost).removeprefix("under ")
        lines.append(f"mass lost: up to {most}, in {worst.case}")
    lines += [f"skipped {counted(count, noun)}: {why}" for why, count in _skips(results).items()]
    if unchecked := dict.fromkeys(name for result in results for name in result.unchecked):
        lines.append(f"unchecked, because not returned: {', '.join(unchecked)}")
    lines += dict.fromkeys(f"unknown {name}" for result in results for name in result.unknown)
    lines += dict.fromkeys(f"not tried: {each}" for result in results for each in result.untried)
    return "\n".join(lines)


def _skips(results: list[Result]) -> Counter[str]:
    """By reason. All the cases that set options which the target does not take share one."""
    options = dict.fromkeys(name for result in results for name in result.lacks)
    lacking = not_taken(options, dict.fromkeys(text for r in results for text in r.remarks))
    skips: Counter[str] = Counter()
    for result in sorted(results, key=lambda result: not result.lacks):
        if result.grade is Grade.SKIPPED:
            skips[lacking if result.lacks else result.detail] += result.examples
    return skips


def verdict(report: Report, noun: str) -> str:
    ran = _total(report.ran)
    ops = {result.op for result in report.ran}
    parts = [f"{counted(ran, noun)} of {counted(len(ops), 'op')}" if ran else f"no {noun} ran"]
    if report.failures:
        parts.append(f"{_total(report.failures):,} failed")
    if report.excused:
        parts.append(f"{len(report.excused):,} failed as expected")
    claimed = [result for result in report.results if result.cause != MISSING_OP]
    if skipped := _total(claimed) - ran:
        parts.append(f"{skipped:,} skipped")
    parts += [counted(len(found), kind) for kind, found in report.gaps.items() if kind != SKIP]
    if report.stale:
        parts.append(counted(len(report.stale), "stale expected failure"))
    if report.ops_not_run:
        parts.append(f"no {noun} ran for --op {', '.join(report.ops_not_run)}")
    if report.max_mass_lost is not None:
        parts.append(f"with at most {100 * report.max_mass_lost:g}% of a tree's mass to lose")
    if report.ops_declined:
        parts.append(f"but no verdict on {', '.join(report.ops_declined)}")
    unjudged = "INCOMPLETE" if ran else "NOTHING JUDGED"
    word = {PASSED: "PASSED", FAILED: "FAILED"}.get(report.status, unjudged)
    text = f"{word}: {', '.join(parts)}"
    if report.strict and report.gaps:
        text += "; --strict lets nothing go unchecked"
    if report.fails_only_on_unusual_input:
        text += f"; all realistic {noun}s passed"
    profile = "" if report.profile == "full" else f", profile {report.profile}"
    text += f" (target {report.target}, require {report.require}{profile})."
    if len(claimed) < len(report.results) and ops and ops == set(report.target_ops):
        text += " The port has no other ops."
    return text


def _total(results: Iterable[Result]) -> int:
    return sum(result.examples for result in results)
