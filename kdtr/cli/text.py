"""Text for people: a report's lines, and on a terminal also colour and a progress bar."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import click

from kdtr.check.causes import Group, explanations
from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import FAILED, PASSED, SKIP, Report
from kdtr.check.runner import MISSING_OP, NO_VERDICT, Result, not_taken
from kdtr.check.suggestion import suggested_pins
from kdtr.fixtures.registry import known_ops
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
    rules = tuple(rule for rule in smallest.rules if all(rule in each.rules for each in others))
    text = describe_result(replace(smallest, location=group.location, rules=rules))
    if others:
        more = f"{'likewise' if group.diagnoses else 'the same symptom in'} {len(others):,} more"
        text += f"\n{more} case{'s' * (len(others) > 1)} (-v shows all): {_listed(others)}"
    return text


def _listed(results: list[Result]) -> str:
    more = ", ..." if len(results) > _MOST_LISTED else ""
    return ", ".join(result.id for result in results[:_MOST_LISTED]) + more


def summary(report: Report, noun: str) -> Iterator[str]:
    """The ops that did not run, why passes were not exact, and what keeps the run from passing."""
    if absent := dict.fromkeys(r.op for r in report.results if r.cause == MISSING_OP):
        yield f"not run, because the port has no such op: {', '.join(absent)}"
    for name in report.unknown_ops:
        yield f"unknown {name}"
    for grade in Grade.OPTIMAL, Grade.VALID:
        passes = [result for result in report.passes if result.grade is grade]
        if found := explanations(passes):
            lines = (f"diagnosis: {each} ({counted(n, noun)})" for each, n in found.items())
            yield "\n".join([f"passed as {grade}, though not exact", *lines])
    if flags := report.passing_flags:
        yield f"the failing {noun}s would all pass with {' or with '.join(flags)}"
    if report.excused:
        yield f"failed as expected: {_listed(report.excused)}"
    yield from (problem.message for problem in report.problems)


def describe_ops(results: list[Result], noun: str, draws: Sequence[Result] = ()) -> Iterator[str]:
    """The counts of each op that the target has. `draws` are those that the results sum up."""
    for op in dict.fromkeys(result.op for result in results if result.cause != MISSING_OP):
        yield _describe_op(op, [result for result in results if result.op == op], noun, draws)


def _describe_op(op: str, results: list[Result], noun: str, draws: Sequence[Result]) -> str:
    grades: Counter[Grade] = Counter()
    for result in results:
        grades[result.grade] += result.examples
    counts = ", ".join(f"{grades[grade]:,} {grade}" for grade in Grade if grades[grade])
    lines = [f"{op}: {counts or 'nothing ran'}"]
    worst = max(results, key=lambda result: result.mass_lost or 0)
    if worst.mass_lost:
        lines.append(f"mass lost: up to {percent(max(worst.mass_lost, 1e-6))}, in {worst.case}")
    for why, count in _skips(op, results).items():  # `stress` counts no draw that it avoided
        lines.append(f"skipped {counted(count, noun)}: {why}" if count else f"not tried: {why}")
    if dropped := dict.fromkeys(name for result in results for name in result.dropped):
        lines.append(f"not tried: the port does not take {', '.join(dropped)}")
    if pins := suggested_pins(draws or results):
        flags = " ".join(f"--pin {each}" for each in pins)
        lines.append(f"most {noun}s could not run; if the port has fixed sizes, pass {flags}")
    if unchecked := dict.fromkeys(name for result in results for name in result.unchecked):
        lines.append(f"unchecked, because not returned: {', '.join(unchecked)}")
    lines += dict.fromkeys(f"unknown {name}" for result in results for name in result.unknown)
    lines += dict.fromkeys(f"not tried: {each}" for result in results for each in result.untried)
    return "\n".join(lines)


def _skips(op: str, results: list[Result]) -> Counter[str]:
    """By reason. All the cases that set options which the target does not take share one."""
    lacking = not_taken(known_ops()[op], *(result.lacks for result in results))
    skips: Counter[str] = Counter()
    for result in sorted(results, key=lambda result: not result.lacks):
        if result.grade is Grade.SKIPPED and (result.examples or result.cause != NO_VERDICT):
            skips[lacking if result.lacks else result.detail] += result.examples
    return skips


def verdict(report: Report, noun: str) -> str:
    ran, settings = _total(report.ran), report.settings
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
    if settings.max_mass_lost is not None:
        parts.append(f"with at most {100 * settings.max_mass_lost:g}% of a tree's mass to lose")
    doubtful = (result.op for result in report.results if result.cause == NO_VERDICT)
    if ran and (names := dict.fromkeys([*report.ops_not_run, *report.ops_unjudged, *doubtful])):
        parts.append(f"but no verdict on {', '.join(names)}")
    unjudged = "INCOMPLETE" if ran else "NOTHING JUDGED"
    word = {PASSED: "PASSED", FAILED: "FAILED"}.get(report.status, unjudged)
    text = f"{word}: {', '.join(parts)}"
    if settings.strict and report.gaps:
        text += "; --strict allows nothing unchecked"
    failed = report.failures + report.excused
    if failed and report.passes and all(r.unusual for r in failed) and not report.stopped_early:
        text += f"; all realistic {noun}s passed"
    profile = "" if settings.profile == "full" else f", profile {settings.profile}"
    text += f" (target {settings.target}, require {settings.pass_line}{profile})."
    if report.pins:
        text += f" This holds only for the pins {' '.join(report.pins)}."
    if len(claimed) < len(report.results) and ops and ops == set(report.target_ops):
        text += " The port has no other ops."
    return text


def _total(results: Iterable[Result]) -> int:
    return sum(result.examples for result in results)


def say(text: str, colour: str | None = None) -> None:
    """Print `text` as text, whoever wrote it, with its first line in `colour` on a terminal."""
    first, newline, rest = printable(text).partition("\n")
    if colour and sys.stdout.isatty():
        first = click.style(first, fg=colour)
    # Through `sys.stdout` as it is now, which a progress bar redirects to keep lines above itself.
    print(first + newline + rest, flush=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Give a function to call after each of `total` steps."""
    if not sys.stdout.isatty():
        yield lambda: None
        return
    # Imported here, because a piped run need not wait for it.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # Soft wrapping leaves a long replay command in one piece.
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
