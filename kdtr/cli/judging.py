"""What `check` and `stress` share: their options, and a run from start to exit status."""

import glob
import math
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import click

from kdtr.check.report import PASS_LINES, PASSED, Report
from kdtr.check.targets.base import Target
from kdtr.check.targets.python import BUILTIN, python_target
from kdtr.cli.screen import say
from kdtr.cli.text import describe_error, summary, verdict
from kdtr.fixtures.op import Op
from kdtr.fixtures.registry import OPS

__all__ = ["Judging", "chosen_ops", "judging_options", "op_option"]

DEFAULT_TIMEOUT = 60.0

Command = TypeVar("Command", bound=Callable[..., None])

op_option = click.option(
    "--op",
    "op_names",
    multiple=True,
    type=click.Choice(list(OPS)),
    help="Only this op; may be repeated.",
)


def chosen_ops(names: tuple[str, ...]) -> list[Op]:
    return [op for op in OPS.values() if not names or op.name in names]


def _seconds(_ctx: click.Context, _option: click.Parameter, value: float) -> float:
    if math.isnan(value) or value <= 0:
        raise click.BadParameter("it must be more than 0")
    return value


def judging_options(command: Command) -> Command:
    """Adds an option for each field of `Judging`."""
    options = (
        op_option,
        click.option(
            "--impl",
            default=BUILTIN,
            metavar="gpu|FILE.py|MODULE",
            help="The target: the built-in kernels (the default), or a Python port.",
        ),
        click.option(
            "--require",
            type=click.Choice(PASS_LINES),
            help="The worst grade that passes.  [default: exact for gpu, else optimal]",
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
            type=click.Path(dir_okay=False, path_type=Path),
            help="Also write the report to this file.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class Judging:
    op_names: tuple[str, ...]
    impl: str
    require: str | None
    timeout: float
    json_path: Path | None

    @contextmanager
    def reporting(self, noun: str) -> Iterator[Report]:
        """Give a report to fill; then print its summary and exit with its status."""
        require = self.require or ("exact" if self.impl == BUILTIN else "optimal")
        report = Report(self.impl, require, list(dict.fromkeys(self.op_names)))
        # However this run ends, an earlier run's pass must not be left to speak for it.
        report.error = "the run did not finish"
        if self.json_path and (self.json_path.is_file() or not self.json_path.exists()):
            report.write_json(self.json_path)
        try:
            yield report
            report.error = ""
        except Exception as error:
            report.error = describe_error(error)
            raise
        finally:
            if self.json_path:
                report.write_json(self.json_path)
        for text in summary(report, noun):
            say(text)
        say(verdict(report, noun), "green" if report.status == PASSED else "red")
        click.get_current_context().exit(report.status)

    def target(self) -> AbstractContextManager[Target]:
        return python_target(self.impl, self.timeout)

    def replay(self, case_id: str, folder: Path | None, seed: int = 0) -> str:
        """The shell command that runs one case again, from the same working folder."""
        words = [*_program(), "check"]
        if folder is not None:
            words.append(f"./{folder}" if str(folder).startswith("-") else str(folder))
        words += ["--case", glob.escape(case_id), "--impl", self.impl]
        if seed:
            words += ["--seed", str(seed)]
        if self.require:
            words += ["--require", self.require]
        if self.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", str(self.timeout)]
        return shlex.join(words)


def _program() -> list[str]:
    """How to start this same kdtr again."""
    if Path(sys.argv[0]).name != "kdtr":
        return [sys.executable, "-m", "kdtr"]
    return ["kdtr" if shutil.which("kdtr") == sys.argv[0] else sys.argv[0]]
