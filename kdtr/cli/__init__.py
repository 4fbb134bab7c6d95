"""The `kdtr` command."""

import io
import os
import signal
import sys
from pathlib import Path

import click

from kdtr import __version__
from kdtr.check.formatting import printable
from kdtr.check.report import UNJUDGED
from kdtr.cli.audit import audit
from kdtr.cli.bench import bench
from kdtr.cli.check import check
from kdtr.cli.convert import convert
from kdtr.cli.gen import gen
from kdtr.cli.mutants import mutants
from kdtr.cli.show import show
from kdtr.cli.stress import stress
from kdtr.cli.text import describe_error
from kdtr.errors import KdtrError

__all__ = ["main"]

_KILLED_BY = 128  # shells report a signal as this plus its number


class _Commands(click.Group):
    """Turns whatever is not a bug in kdtr into a message and an exit status."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Refuses a repeated flag that takes one value, of which click would keep the last."""
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            inner = click.Context(command, ctx, name, resilient_parsing=True)
            *_, given = command.make_parser(inner).parse_args(list(rest))
            for flag in (each for each in given if isinstance(each, click.Option)):
                if not (flag.multiple or flag.is_flag) and given.count(flag) > 1:
                    raise click.UsageError(f"{flag.opts[0]} may be given only once", inner)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_KILLED_BY + signal.SIGINT)
        except BrokenPipeError:
            # Python flushes stdout once more as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_KILLED_BY + signal.SIGPIPE)
        except (KdtrError, OSError, MemoryError) as error:
            click.echo(printable(f"kdtr: {describe_error(error)}"), err=True)
            ctx.exit(UNJUDGED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kdtr", message="%(prog)s %(version)s")
def main() -> None:
    """Golden files, a checker and GPU kernels for DDTree speculative decoding."""


@main.command("include-dir")
def include_dir() -> None:
    """Print the folder of kdtr.h, the header for ports in C, C++ and CUDA."""
    click.echo(Path(__file__).resolve().parents[1] / "include")


for _command in (gen, check, stress, audit, show, convert, mutants, bench):
    main.add_command(_command)
