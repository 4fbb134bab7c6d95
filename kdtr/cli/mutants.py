"""`kdtr mutants`: which golden cases catch which bugs."""

from collections.abc import Iterator
from pathlib import Path

import click

from kdtr.check.mutation import Trial, try_mutant
from kdtr.check.report import FAILED, PASSED
from kdtr.cli.destinations import JSON_REPORT_OR_DASH, write_report
from kdtr.cli.judging import chosen_ops, op_option
from kdtr.cli.screen import progress, say
from kdtr.cli.text import counted
from kdtr.errors import InputError
from kdtr.files import json_bytes
from kdtr.fixtures.op import Op

MOST_LISTED = 4


@click.command()
@op_option
@click.option("--quick", is_flag=True, help="Stop each bug at the first case that catches it.")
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
    ctx: click.Context, op_names: tuple[str, ...], quick: bool, json_path: Path | None
) -> None:
    """Run known bugs and sound variants through the standard suite.

    Exits with 1 if a bug survives or a sound variant fails.
    """
    ops, trials = chosen_ops(op_names), {}
    if not any(op.mutants() for op in ops):
        raise InputError(f"there are no mutants of {', '.join(op_names)}")
    if json_path == Path("-"):
        trials = dict(_trials(ops, quick))
        click.echo(_as_json(trials), nl=False)
    else:
        with progress("mutants", sum(len(op.mutants()) for op in ops)) as advance:
            for name, trial in _trials(ops, quick):
                trials[name] = trial
                say(_describe(name, trial), "red" if trial.problem else None)
                advance()
        if json_path:
            write_report(json_path, _as_json(trials))
        say(_summary(trials))
    ctx.exit(FAILED if _problems(trials) else PASSED)


def _trials(ops: list[Op], quick: bool) -> Iterator[tuple[str, Trial]]:
    for op in ops:
        goldens = [op.generate(case, 0) for case in op.cases()]
        for mutant in op.mutants():
            yield f"{op.name}/{mutant.name}", try_mutant(mutant, goldens, quick=quick)


def _problems(trials: dict[str, Trial]) -> list[str]:
    return [name for name, trial in trials.items() if trial.problem]


def _describe(name: str, trial: Trial) -> str:
    lines = [f"{trial.grade} {name}: {trial.mutant.diagnosis}"]
    if cases := [case for case, grade in trial.caught_by.items() if grade is trial.grade]:
        more = f" and {len(cases) - MOST_LISTED} more" if len(cases) > MOST_LISTED else ""
        lines.append(f"caught by {', '.join(cases[:MOST_LISTED])}{more}")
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
    return json_bytes({"passed": not _problems(trials), "mutants": rows})
