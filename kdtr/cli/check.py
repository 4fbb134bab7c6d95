"""`kdtr check`: judge a target on goldens."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from kdtr.check.examiner import Examiner, in_profile
from kdtr.check.formatting import describe_result
from kdtr.check.report import Report
from kdtr.check.runner import Result
from kdtr.check.saving import checked, refuse_as_destination
from kdtr.check.selection import ops_named, read_expected_failures, select, unmatched, whole_suite
from kdtr.cli.destinations import GOLDEN_FOLDER
from kdtr.cli.judging import Judging, judging_options, suite_option
from kdtr.cli.screen import progress, say
from kdtr.cli.text import counted, describe_group, describe_ops
from kdtr.fixtures.bundles import MANIFEST, missing_files
from kdtr.fixtures.prefetch import prefetched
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


@click.command(epilog=PROTOCOL_HELP)
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@judging_options
@click.option(
    "--outputs",
    metavar="DIR2",
    help="The target: results made elsewhere, in DIR2/<op>/<case>.<extension>.",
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
    help="Ids or globs of cases that must fail, one a line.",
)
@click.option("--seed", type=int, help="The standard suite's seed.  [default: 0]")
@suite_option
@click.option(
    "--save-outputs",
    type=GOLDEN_FOLDER,
    metavar="DIR3",
    help="Keep the target's answers there, as --outputs and `show --actual` read them.",
)
@click.option("--list", "listing", is_flag=True, help="Print the cases' ids and run nothing.")
@click.option("-v", "--verbose", is_flag=True, help="Show every case, not one for each cause.")
def check(
    folder: Path | None,
    globs: tuple[str, ...],
    expected_failures: Path | None,
    seed: int | None,
    suite_number: int | None,
    save_outputs: Path | None,
    listing: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Judge a target on DIR's goldens, or on the standard suite.

    Exits with 0 if cases ran and all passed; 1 if one failed, an op named with --op did not run
    or an expected failure is stale; and 2 if nothing could be judged.
    """
    judging = Judging(**options)
    op_names = ops_named(judging.op_names, globs)
    if listing:
        suite = whole_suite(folder, seed, op_names)
        for source in select(suite, judging.op_names, globs, folder, suite_number):
            if options["profile"] != "realistic" or in_profile(source.golden(), "realistic"):
                say(source.id)
        return
    inputs = _inputs(folder, expected_failures, judging.outputs)
    with judging.reporting("case", inputs) as report:
        settings = judging.settings
        # An expected failure is stale if it matches no case at all, of whichever op.
        suite = whole_suite(folder, seed, () if expected_failures else op_names)
        sources = select(suite, judging.op_names, globs, folder, suite_number)
        if expected_failures:
            report.expected_failures = read_expected_failures(expected_failures)
            report.unmatched = unmatched(report.expected_failures, suite)
        if folder:
            _note_oddities(folder, judging.outputs)
        if save_outputs:
            refuse_as_destination(save_outputs, settings.route)
        if settings.profile == "kernel" and settings.route.flag != "--impl":
            say("note: only --impl can be given strided arrays and far offsets", "yellow")
        with (
            _showing_failures(report, verbose),
            nullcontext(sources) if folder else prefetched(sources) as ready,
            settings.route.open(settings.timeout) as target,
            progress("check", len(sources)) as advance,
        ):
            examiner = Examiner(target, settings, report.fails, stored=folder is not None)
            report.unknown_ops = examiner.unknown_ops
            for _, cases in groupby(ready, lambda source: source.op.name):
                with _one_op(report, examiner, verbose) as results:
                    for source in cases:
                        if result := checked(examiner, source, folder, seed, save_outputs):
                            results.append(result)
                        advance()
        for text in describe_ops(report, (result.op for result in report.results), "case"):
            say(text)
        if left_out := len(sources) - len(report.results):
            say(f"the realistic profile leaves out {counted(left_out, 'case')}")


def _inputs(folder: Path | None, known: Path | None, outputs: str | None) -> dict[Path, str]:
    """The files that the run reads, and that --json or --junit could overwrite by mistake."""
    inputs = {known: "the list of expected failures"} if known else {}
    if folder:
        inputs[folder / MANIFEST] = "the goldens' manifest"
    if outputs:
        results = (path for op in known_ops() for path in Path(outputs, op).glob("*"))
        inputs |= dict.fromkeys(results, "one of the --outputs")
    return inputs


@contextmanager
def _one_op(report: Report, examiner: Examiner, verbose: bool) -> Iterator[list[Result]]:
    """Collects an op's results, since a diagnosis needs them all. Ctrl-C loses none of them."""
    results: list[Result] = []
    try:
        try:
            yield results
        finally:
            results = examiner.diagnosed(results)
    finally:
        report.results += results
        for result in results if verbose else ():
            if (failed := report.fails(result)) and report.is_expected(result):
                say(f"as expected, {describe_result(result)}", "yellow")
            else:
                say(describe_result(result), "red" if failed else None)


@contextmanager
def _showing_failures(report: Report, shown_already: bool) -> Iterator[None]:
    """Even after Ctrl-C, which is how a run on a hanging port tends to end."""
    try:
        yield
    finally:
        for group in () if shown_already else report.groups:
            say(describe_group(group), "red")


def _note_oddities(folder: Path, outputs: str | None) -> None:
    if missing := missing_files(folder):
        lost = counted(len(missing), "case")
        say(f"note: {folder} lacks {lost} that its manifest lists, such as {missing[0]}", "yellow")
    if outputs and Path(outputs).resolve() == folder.resolve():
        say("note: --outputs names the goldens themselves, so this judges no port", "yellow")
