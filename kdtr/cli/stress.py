"""`kdtr stress`: judge a target on random inputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kdtr.check.examiner import Examiner
from kdtr.check.formatting import describe_result
from kdtr.check.run import FAILURES_FOLDER
from kdtr.check.runner import Result
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import chosen_ops, judging_options, reporting
from kdtr.cli.text import describe_ops, progress, say
from kdtr.errors import InputError
from kdtr.fixtures.bundles import write_goldens
from kdtr.fixtures.pins import pinned
from kdtr.show.text import describe_golden


@click.command()
@judging_options
@click.option("--outputs", hidden=True)  # only to say why it cannot work
@click.option(
    "--examples",
    default=1000,
    type=click.IntRange(min=1),
    show_default=True,
    help="How many examples must run for each op.",
)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same inputs.")
@click.option(
    "--save",
    "folder",
    default=FAILURES_FOLDER,
    type=GOLDEN_FOLDER,
    show_default=True,
    help="Where a failure is saved as a golden.",
)
@click.option(
    "--keep-going", is_flag=True, help="Go on after a failure, and save one for each cause."
)
def stress(examples: int, seed: int, folder: Path, keep_going: bool, **options: Any) -> None:
    """Check a port on random inputs. A failure is shrunk, printed and saved as a golden.

    Exits as `kdtr check` does.
    """
    # Imported here, because no other command need wait for Hypothesis.
    from kdtr.check.stress import Sweep

    with reporting("example", {}, **options) as report:
        if (settings := report.settings).outputs:
            raise InputError("--outputs cannot answer new inputs: use --impl or --exec")
        with settings.open_target() as target:
            report.target_ops, report.stopped_early = list(target.ops), not keep_going
            examiner = Examiner(target, settings)
            for op in chosen_ops(options["op_names"]):
                with progress(op.name, examples) as advance:
                    sweep = Sweep(
                        examiner,
                        pinned(op, settings.pin).under(settings.rule),
                        seed,
                        keep_going,
                        advance,
                    )
                    for found in sweep.run(examples):
                        if isinstance(found, Result):
                            report.results.append(found)
                            continue
                        result = replace(found.result, replay=settings.replay(found.result, folder))
                        report.results.append(result)
                        try:
                            write_goldens(folder, found.goldens)
                        finally:
                            say(describe_result(result), "red")
                            say(describe_golden(found.goldens[-1], found.returned))
                results = [result for result in report.results if result.op == op.name]
                for text in describe_ops(results, "example", sweep.draws):
                    say(text)
