"""`kdtr stress`: judge a target on random inputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kdtr.check.causes import explanations
from kdtr.check.examiner import Examiner
from kdtr.check.formatting import describe_result
from kdtr.check.report import FAILED, Report
from kdtr.check.runner import Result
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import Judging, chosen_ops, judging_options
from kdtr.cli.screen import progress, say
from kdtr.cli.text import describe_ops
from kdtr.errors import KdtrError
from kdtr.fixtures.bundles import write_goldens
from kdtr.show.text import describe_golden


@click.command()
@judging_options
@click.option("--outputs", hidden=True)  # only to say why it cannot work
@click.option(
    "--examples",
    default=1000,
    type=click.IntRange(min=1),
    show_default=True,
    help="How many must run for each op.",
)
@click.option("--seed", default=0, show_default=True, help="The same seed repeats a sweep.")
@click.option(
    "--save",
    "folder",
    default="kdtr-failures",
    type=GOLDEN_FOLDER,
    show_default=True,
    help="Where a failure is saved as a golden.",
)
@click.option(
    "--keep-going", is_flag=True, help="Sweep on after a failure, and save one for each cause."
)
def stress(examples: int, seed: int, folder: Path, keep_going: bool, **options: Any) -> None:
    """Judge a target on random inputs, and shrink, print and save a failure.

    Exits as `kdtr check` does.
    """
    # Imported here, because no other command need wait for Hypothesis.
    from kdtr.check.stress import Shortfall, Stress

    judging = Judging(**options)
    with (
        judging.reporting("example", {}) as report,
        (settings := judging.settings).route.start(settings.timeout) as target,
    ):
        examiner = Examiner(target, settings, report.fails)
        report.unknown_ops, report.stopped_early = examiner.unknown_ops, not keep_going
        report.target_ops = list(target.ops)
        shortfalls = []
        for op in chosen_ops(judging.op_names):
            with progress(op.name, examples) as advance:
                sweeper = Stress(examiner, seed, keep_going, on_example=advance)
                for found in sweeper.sweep(op.under(settings.rule), examples):
                    if isinstance(found, Result):
                        report.results.append(found)
                    elif isinstance(found, Shortfall):
                        shortfalls.append(found.message)
                    else:
                        result = replace(found.result, replay=settings.replay(found.result, folder))
                        report.results.append(result)
                        try:
                            write_goldens(folder, found.goldens)
                        finally:
                            say(describe_result(result, explanations([result])), "red")
                            say(describe_golden(found.goldens[-1], found.returned))
            _describe(report, op.name)
        for message in shortfalls:
            say(message, "red")
        if shortfalls and replace(report, error="").status != FAILED:
            raise KdtrError(
                "too few examples ran for a pass; `kdtr check` judges what the target takes"
            )


def _describe(report: Report, op: str) -> None:
    """A result of no examples names something that the sweep avoided."""
    counted = [result for result in report.results if result.examples]
    for text in describe_ops(replace(report, results=counted), [op], "example"):
        say(text)
    for result in report.results:
        if result.op == op and not result.examples:
            say(f"{op}: not tried: {result.detail}")
