"""`kdtr stress`: judge a target on random inputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kdtr.check.causes import explanations
from kdtr.check.formatting import describe_result
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import Judging, chosen_ops, judging_options
from kdtr.cli.screen import progress, say
from kdtr.cli.text import describe_op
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
    help="How many for each op.",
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
def stress(examples: int, seed: int, folder: Path, **options: Any) -> None:
    """Judge a target on random inputs, and shrink, print and save a failure.

    Exits as `kdtr check` does.
    """
    # Imported here, because no other command need wait for Hypothesis.
    from kdtr.check.stress import Stress

    judging = Judging(**options)
    with (
        judging.reporting("example", {}) as report,
        judging.settings.route.start(judging.settings.timeout) as target,
    ):
        for op in chosen_ops(judging.op_names):
            with progress(op.name, examples) as advance:
                sweeper = Stress(target, report.fails, seed, on_example=advance)
                results, finding = sweeper.sweep(op.under(judging.settings.rule), examples)
            report.results += results
            if finding:
                result, golden = finding
                report.results.append(
                    replace(result, replay=judging.settings.replay([result.id], folder))
                )
                try:
                    write_goldens(folder, [golden])
                finally:
                    say(describe_result(report.results[-1], explanations([result])), "red")
                    say(describe_golden(golden))
            say(describe_op(report, op.name, "example"))
