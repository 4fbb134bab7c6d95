"""What `check` and `stress` share: their options, and a run from start to exit status."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from kdtr.check.junit import to_junit
from kdtr.check.report import PASSED, Report, to_json
from kdtr.check.settings import PASS_LINES, RULES, Settings
from kdtr.cli.destinations import JSON_REPORT, JUNIT_REPORT, refuse_overlap, write_report
from kdtr.cli.text import describe_error, say, summary, verdict
from kdtr.fixtures.op import NEWEST_SUITE, Op
from kdtr.fixtures.pins import parse
from kdtr.fixtures.profiles import PROFILES
from kdtr.fixtures.registry import OPS, known_ops

Command = TypeVar("Command", bound=Callable[..., None])


class _OpName(click.Choice[str]):
    """Looks the names up when they are needed, so that importing the CLI loads no plug-in."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(known_ops())


op_option = click.option(
    "--op",
    "op_names",
    multiple=True,
    type=_OpName(),
    metavar="OP",
    help=f"Only this op; may be repeated. One of {', '.join(OPS)}, or a plug-in's.",
)
suite_option = click.option(
    "--suite",
    "suite_number",
    type=click.IntRange(1, NEWEST_SUITE),
    metavar="N",
    help=f"Only the standard cases up to this suite.  [default: {NEWEST_SUITE}]",
)
profile_option = click.option(
    "--profile",
    type=click.Choice(PROFILES),
    default=Settings.profile,
    show_default=True,
    help="realistic: only the inputs that an engine sends. full: every legal input. kernel: also "
    "strided caches, 64-bit offsets, padding values and NaN inputs.",
)
pin_option = click.option(
    "--pin",
    multiple=True,
    metavar="NAME=VALUE[,VALUE...]",
    help="Make the cases around the only values that a port takes, of an axis (C=128), a scalar "
    "(k=8) or an array's type (q=bfloat16); may be repeated.",
)


def chosen_ops(names: tuple[str, ...]) -> list[Op]:
    return [op for op in known_ops().values() if not names or op.name in names]


def _seconds(_ctx: click.Context, _option: click.Parameter, value: float) -> float:
    if math.isnan(value) or value <= 0:
        raise click.BadParameter("it must be more than 0")
    return value


def judging_options(command: Command) -> Command:
    """Adds the options whose values `reporting` takes."""
    options = (
        op_option,
        click.option(
            "--impl",
            metavar="gpu|FILE.py|MODULE",
            help="Check this Python port, or the built-in kernels (the default).",
        ),
        click.option(
            "--exec",
            "command",
            metavar="COMMAND",
            help="Check this shell command, which speaks the protocol in `kdtr check --help`.",
        ),
        profile_option,
        pin_option,
        click.option(
            "--limit",
            multiple=True,
            metavar="NAME=MAX",
            help="Skip inputs with an axis or scalar above MAX, as in N=128; may be repeated.",
        ),
        click.option(
            "--strict",
            is_flag=True,
            help="Fail if anything goes unchecked, such as a skipped case or an optional output.",
        ),
        click.option(
            "--require",
            type=click.Choice(PASS_LINES),
            help="The worst grade that passes.  [default: exact for gpu, else optimal]",
        ),
        click.option(
            "--rule",
            type=click.Choice(RULES),
            default=Settings.rule,
            show_default=True,
            help="An optimal tree is the most probable of all trees (ddtree), of those that hold "
            "the top-1 chain (chain-first), or of those of its own size (any-size).",
        ),
        click.option(
            "--max-mass-lost",
            type=float,
            metavar="F",
            help="Accept a valid tree that loses at most this share (0 to 1) of the probability "
            "mass.",
        ),
        click.option(
            "--timeout",
            default=Settings.timeout,
            callback=_seconds,
            show_default=True,
            metavar="SECONDS",
            help="How long the port may take over one case.",
        ),
        click.option("--json", "json_path", type=JSON_REPORT, help="Also write a JSON report."),
        click.option("--junit", "junit_path", type=JUNIT_REPORT, help="Also write JUnit XML."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def reporting(
    noun: str,
    inputs: Mapping[Path, str],
    op_names: tuple[str, ...],
    json_path: Path | None,
    junit_path: Path | None,
    **flags: Any,
) -> Iterator[Report]:
    """Give a report to fill; then print its summary and exit with its status.

    `inputs` are files that no report may replace, each with what it is. `flags` are the settings.
    """

    def write(final: bool) -> None:
        for path, render in (json_path, to_json), (junit_path, to_junit):
            if path:
                write_report(path, render(report), final)

    refuse_overlap({"--json": json_path, "--junit": junit_path}, inputs)
    # However this run ends, an earlier run's passing report must not be left in place.
    report = Report(Settings(), list(dict.fromkeys(op_names)), error="the run did not finish")
    try:
        parse(flags["pin"], op_names)
        report.settings = Settings(**flags)
        write(final=False)
        yield report
        report.error = ""
    except Exception as error:
        report.error = describe_error(error)
        raise
    finally:
        write(final=True)
    for text in summary(report, noun):
        say(text)
    say(verdict(report, noun), "green" if report.status == PASSED else "red")
    click.get_current_context().exit(report.status)
