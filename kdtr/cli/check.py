"""`kdtr check`: judge a target on goldens."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from kdtr.check.examiner import in_profile
from kdtr.check.formatting import describe_result
from kdtr.check.parallel import ParallelRun
from kdtr.check.report import Report
from kdtr.check.run import Run, by_op
from kdtr.check.runner import Result
from kdtr.check.selection import select
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import judging_options, reporting, suite_option
from kdtr.cli.text import counted, describe_group, describe_ops, progress, say
from kdtr.fixtures.folders import MANIFEST
from kdtr.fixtures.prefetch import usable_cores
from kdtr.fixtures.registry import known_ops

PROTOCOL_HELP = """\b
The protocol of --exec. Every message is one KDTR bundle, whose bytes 16 to 23
give its total size (u64, little-endian). Flush stdout after each, and print
only to stderr, whose end is shown with a failure.
  hello    you write it first: `protocol` (int32, 1) and, for each op that you
           have, the text `ops/<op>`: its optional arguments that you take,
           separated by spaces. Or the text `error`, if you cannot start.
  request  read from stdin: the text `meta/op`, and `in/<argument>` for each
           argument, batched; scalars have rank 0.
  reply    one for each request: `out/<output>` for each output, batched. Or
           the text `error`; or the text `fault`, if you wrote out of bounds;
           or the text `unsupported`, the reason to skip this case.
Exit when stdin ends. After a crash, a timeout, an error or a fault, kdtr
starts the command again for the next case, unless an entry `intact` comes
with the error."""


def _jobs(_ctx: click.Context, _option: click.Parameter, value: str) -> int:
    if value != "auto" and not (value.isdecimal() and int(value)):
        raise click.BadParameter(f"it takes a number from 1, or auto, not {value!r}")
    return usable_cores() if value == "auto" else int(value)


@click.command(epilog=PROTOCOL_HELP)
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@judging_options
@click.option(
    "--outputs",
    metavar="DIR2",
    help="Check the results saved in DIR2/<op>/<case>.<extension>.",
)
@click.option(
    "--case",
    "globs",
    multiple=True,
    metavar="GLOB",
    help="Only cases whose id (op/case) or name matches; may be repeated.",
)
@click.option(
    "--expected-failures",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A file with the ids or globs of cases that must fail, one on each line.",
)
@click.option("--seed", type=int, help="The standard suite's seed.  [default: 0]")
@suite_option
@click.option(
    "--save-outputs",
    type=GOLDEN_FOLDER,
    metavar="DIR3",
    help="Save the port's answers in DIR3, for --outputs and `kdtr show --actual`.",
)
@click.option("--list", "listing", is_flag=True, help="Print the cases' ids and run nothing.")
@click.option("-v", "--verbose", is_flag=True, help="Show every case, not one for each cause.")
@click.option("-x", "--exit-first", is_flag=True, help="Stop at the first failure.")
@click.option(
    "-j",
    "--jobs",
    default="1",
    callback=_jobs,
    metavar="N|auto",
    help="Check N ops at once, each with its own copy of the port; auto is one for each core.",
)
def check(
    folder: Path | None,
    globs: tuple[str, ...],
    expected_failures: Path | None,
    seed: int | None,
    suite_number: int | None,
    save_outputs: Path | None,
    listing: bool,
    verbose: bool,
    exit_first: bool,
    jobs: int,
    **options: Any,
) -> None:
    """Check a port on the goldens in DIR, or on the standard suite.

    Exits with 0 if all cases passed. Exits with 1 if a case failed, an op named with --op did not
    run, an expected failure is stale or --strict found a gap. Exits with 2 if the selected cases
    could not be judged.
    """
    selected = partial(
        select, folder, seed, options["op_names"], globs, suite_number, options["pin"]
    )
    if listing:
        for source in selected().sources:
            is_certain = options["profile"] != "realistic" and not source.around
            if is_certain or in_profile(source.made(), options["profile"]):
                say(source.id)
        return
    inputs = _inputs(folder, expected_failures, options["outputs"])
    with reporting("case", inputs, **options) as report:
        settings, selection = report.settings, selected(expected_failures)
        report.exit_first = exit_first
        if jobs > 1 and len(by_op(selection.sources)) > 1:
            run: Run = ParallelRun(selection, report, save_outputs, jobs, selected)
        else:
            run = Run(selection, report, save_outputs)
        if settings.profile == "kernel" and (settings.command or settings.outputs):
            say("note: strided caches and 64-bit offsets are tried only with --impl", "yellow")
        try:
            with progress("check", len(selection.sources)) as advance:
                run.check_all(advance, partial(_show_all, report) if verbose else lambda _: None)
        finally:  # even after Ctrl-C, which is how a run on a hanging port tends to end
            for group in () if verbose else report.groups:
                say(describe_group(group), "red")
        for text in describe_ops(report.results, "case"):
            say(text)
        if left_out := len(selection.sources) - len(report.results) - report.not_run:
            causes = ["--pin"] * bool(settings.pin)
            causes += ["the realistic profile"] * (settings.profile == "realistic")
            say(f"{' or '.join(causes)} leaves out {counted(left_out, 'case')}")


def _inputs(folder: Path | None, known: Path | None, outputs: str | None) -> dict[Path, str]:
    """The files that the run reads, and that --json or --junit could overwrite by mistake."""
    inputs = {known: "the list of expected failures"} if known else {}
    if folder:
        inputs[folder / MANIFEST] = "the goldens' manifest"
    if outputs:
        results = (path for op in known_ops() for path in Path(outputs, op).glob("*"))
        inputs |= dict.fromkeys(results, "one of the --outputs")
    return inputs


def _show_all(report: Report, results: Sequence[Result]) -> None:
    for result in results:
        if (failed := report.settings.fails(result)) and report.is_expected(result):
            say(f"as expected, {describe_result(result)}", "yellow")
        else:
            say(describe_result(result), "red" if failed else None)
