"""Text for people: a target's or a file's words, made harmless, and the lines of a report."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kdtr.check.report import FAILED, PASSED, Report
from kdtr.check.runner import Result
from kdtr.fixtures.verdict import Grade

__all__ = ["counted", "describe_error", "describe_result", "printable", "summary", "verdict"]


def printable(text: str) -> str:
    """Spell out control characters, and indent later lines so that none can pose as ours."""
    return "\n  ".join(
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line.expandtabs())
        for line in text.split("\n")
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def describe_result(result: Result) -> str:
    lines = [f"{result.grade} {result.id}: {result.detail}".removesuffix(": ")]
    if result.replay:
        lines.append(f"about: {result.about}")
        lines += [f"printed: {line}" for line in result.log.splitlines()]
        lines.append(f"replay: {result.replay}")
    return "\n".join(lines)


def summary(report: Report, noun: str) -> Iterator[str]:
    """For each op, how many got each grade, what was skipped and what went unchecked."""
    for op in dict.fromkeys(result.op for result in report.results):
        results = [result for result in report.results if result.op == op]
        grades: Counter[Grade] = Counter()
        skips: Counter[str] = Counter()
        for result in results:
            grades[result.grade] += result.examples
            if result.grade is Grade.SKIPPED:
                skips[result.detail] += result.examples
        counts = ", ".join(f"{grades[grade]:,} {grade}" for grade in Grade if grades[grade])
        lines = [f"{op}: {counts}"]
        lines += [f"skipped {counted(count, noun)}: {why}" for why, count in skips.items()]
        if unchecked := dict.fromkeys(name for result in results for name in result.unchecked):
            lines.append(f"unchecked, because not returned: {', '.join(unchecked)}")
        yield "\n".join(lines)


def verdict(report: Report, noun: str) -> str:
    ran, failed = _total(report.ran), _total(filter(report.fails, report.results))
    parts = [f"{counted(ran, noun)} ran", f"{failed:,} failed"]
    if skipped := _total(report.results) - ran:
        parts.append(f"{skipped:,} skipped")
    if report.ops_not_run:
        parts.append(f"no {noun} ran for --op {', '.join(report.ops_not_run)}")
    word = {PASSED: "PASSED", FAILED: "FAILED"}.get(report.status, "NOTHING JUDGED")
    return f"{word}: {', '.join(parts)} (target {report.target}, require {report.require})"


def _total(results: Iterable[Result]) -> int:
    return sum(result.examples for result in results)
