"""What `check` and `stress` share: their options, and a run from start to exit status."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click

from kdtr.check.junit import to_junit
from kdtr.check.report import PASS_LINES, PASSED, Report, to_json
from kdtr.check.settings import RULES, Settings
from kdtr.check.targets.route import DEFAULT_TIMEOUT, Route
from kdtr.cli.destinations import JSON_REPORT, JUNIT_REPORT, refuse_overlap, write_report
from kdtr.cli.screen import say
from kdtr.cli.text import describe_error, summary, verdict
from kdtr.errors import InputError
from kdtr.fixtures.op import NEWEST_SUITE, Op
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
    help="realistic: only what an engine sends. full: every legal input. kernel: also strided "
    "and huge arrays, defined padding, and NaN and cycles answered in range.",
)


def chosen_ops(names: tuple[str, ...]) -> list[Op]:
    return [op for op in known_ops().values() if not names or op.name in names]


def _seconds(_ctx: click.Context, _option: click.Parameter, value: float) -> float:
    if math.isnan(value) or value <= 0:
        raise click.BadParameter("it must be more than 0")
    return value


def judging_options(command: Command) -> Command:
    """Adds the options that `Judging` requires."""
    options = (
        op_option,
        click.option(
            "--impl",
            metavar="gpu|FILE.py|MODULE",
            help="The target: the built-in kernels (the default), or a Python port.",
        ),
        click.option(
            "--exec",
            "command",
            metavar="COMMAND",
            help="The target: a shell command that serves the protocol of `kdtr check --help`.",
        ),
        profile_option,
        click.option(
            "--limit",
            multiple=True,
            metavar="NAME=MAX",
            help="The port's own bound on an axis or a scalar, as in N=128; may be repeated.",
        ),
        click.option(
            "--strict",
            is_flag=True,
            help="Fail on a skipped case, an unchecked output or an unknown name.",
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
            help="What an optimal tree is best among: all trees, those that hold the rank-0 "
            "chain, or those of its own size.",
        ),
        click.option(
            "--max-mass-lost",
            type=float,
            metavar="F",
            help="A valid tree that loses more than this share (0 to 1) fails. "
            "Makes valid the default of --require.",
        ),
        click.option(
            "--timeout",
            default=DEFAULT_TIMEOUT,
            callback=_seconds,
            show_default=True,
            metavar="SECONDS",
            help="How long the target may take over one case.",
        ),
        click.option(
            "--json",
            "json_path",
            type=JSON_REPORT,
            help="Also write the report to this file.",
        ),
        click.option(
            "--junit",
            "junit_path",
            type=JUNIT_REPORT,
            help="Also write it as JUnit XML.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


class Judging:
    """The values of `judging_options`. Those that are not named here are fields of `Settings`."""

    def __init__(
        self,
        op_names: tuple[str, ...],
        impl: str | None,
        command: str | None,
        outputs: str | None,
        json_path: Path | None,
        junit_path: Path | None,
        **flags: Any,
    ) -> None:
        self.op_names, self.outputs = op_names, outputs
        self.json_path, self.junit_path = json_path, junit_path
        self._targets, self._flags = (impl, command, outputs), flags

    @cached_property
    def settings(self) -> Settings:
        try:
            return Settings(Route.choose(*self._targets), **self._flags)
        except InputError as error:
            raise click.UsageError(str(error)) from None

    @contextmanager
    def reporting(self, noun: str, inputs: Mapping[Path, str]) -> Iterator[Report]:
        """Give a report to fill; then print its summary and exit with its status.

        `inputs` are files that no report may replace, each with what it is.
        """
        refuse_overlap({"--json": self.json_path, "--junit": self.junit_path}, inputs)
        report = Report("", self._flags["require"] or "", list(dict.fromkeys(self.op_names)))
        # However this run ends, an earlier run's passing report must not be left in place.
        report.error = "the run did not finish"
        self._write(report, final=False)
        try:
            report.target, report.require = self.settings.route.value, self.settings.pass_line
            report.max_mass_lost = self.settings.max_mass_lost
            report.profile, report.strict = self.settings.profile, self.settings.strict
            yield report
            report.error = ""
        except Exception as error:
            report.error = describe_error(error)
            raise
        finally:
            self._write(report, final=True)
        for text in summary(report, noun):
            say(text)
        say(verdict(report, noun), "green" if report.status == PASSED else "red")
        click.get_current_context().exit(report.status)

    def _write(self, report: Report, final: bool) -> None:
        for path, render in (self.json_path, to_json), (self.junit_path, to_junit):
            if path:
                write_report(path, render(report), final)
