"""`kdtr mutants`: which golden cases catch which bugs."""

from collections.abc import Iterator
from pathlib import Path

import click

from kdtr.check.mutation import Trial, try_index_mutants, try_mutant
from kdtr.check.report import FAILED, PASSED
from kdtr.cli.destinations import JSON_REPORT_OR_DASH, write_report
from kdtr.cli.judging import chosen_ops, op_option, suite_option
from kdtr.cli.text import counted, progress, say
from kdtr.errors import InputError
from kdtr.files import json_bytes
from kdtr.fixtures.coerce import some_of
from kdtr.fixtures.op import NEWEST_SUITE, Op

MOST_LISTED = 4


@click.command()
@op_option
@click.option("--quick", is_flag=True, help="Stop each bug at the first case that catches it.")
@click.option("--index", is_flag=True, help="Run the generated index bugs, not the listed mutants.")
@suite_option
@click.option(
    "--json",
    "json_path",
    type=JSON_REPORT_OR_DASH,
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write every catch as JSON to FILE, or without FILE print it in place of the text.",
)
@click.pass_context
def mutants(
    ctx: click.Context,
    op_names: tuple[str, ...],
    quick: bool,
    index: bool,
    suite_number: int | None,
    json_path: Path | None,
) -> None:
    """Run known bugs and sound variants through the standard suite.

    Exits with 1 if a bug survives or a sound variant fails.
    """
    ops, suite = chosen_ops(op_names), suite_number or NEWEST_SUITE
    running = _trials(ops, quick, index, suite)
    if json_path == Path("-"):
        click.echo(_as_json(trials := dict(running)), nl=False)
    else:
        trials = {}
        if json_path:  # however this run ends, an earlier run's passing report must not be left
            write_report(json_path, _as_json(trials), final=False)
        total = None if index else sum(len(op.mutants()) for op in ops)
        with progress("mutants", total) as advance:
            for name, trial in running:
                trials[name] = trial
                say(_describe(name, trial), "red" if trial.problem else None)
                advance()
        if json_path:
            write_report(json_path, _as_json(trials))
        say(_summary(trials))
    ctx.exit(FAILED if _problems(trials) else PASSED)


def _trials(ops: list[Op], quick: bool, index: bool, suite: int) -> Iterator[tuple[str, Trial]]:
    """Raises if there are none."""
    trial = None
    for op in ops:
        if goldens := [op.generate(case, 0) for case in op.standard_cases() if case.suite <= suite]:
            listed = (try_mutant(mutant, goldens, quick=quick) for mutant in op.mutants())
            for trial in try_index_mutants(goldens) if index else listed:
                yield f"{op.name}/{trial.mutant.name}", trial
    if trial is None:
        names = ", ".join(op.name for op in ops)
        raise InputError(f"there are no mutants of {names} in suite {suite}")


def _problems(trials: dict[str, Trial]) -> list[str]:
    return [name for name, trial in trials.items() if trial.problem]


def _describe(name: str, trial: Trial) -> str:
    lines = [f"{trial.grade} {name}: {trial.mutant.diagnosis}"]
    if cases := [case for case, grade in trial.caught_by.items() if grade is trial.grade]:
        lines.append(f"caught by {some_of(cases, MOST_LISTED)}")
    if trial.problem:
        lines.append(trial.problem)
    return "\n".join(lines)


def _summary(trials: dict[str, Trial]) -> str:
    total = counted(len(trials), "mutant")
    if problems := _problems(trials):
        return f"FAILED: {len(problems)} of {total} got another grade: {', '.join(problems)}"
    return f"PASSED: {total} got the expected grade"


def _as_json(trials: dict[str, Trial]) -> bytes:
    rows = [
        {
            "id": name,
            "diagnosis": trial.mutant.diagnosis,
            "expected": trial.mutant.grade,
            "grade": trial.grade,
            "problem": trial.problem,
            "caught_by": trial.caught_by,
        }
        for name, trial in trials.items()
    ]
    return json_bytes({"passed": bool(trials) and not _problems(trials), "mutants": rows})
