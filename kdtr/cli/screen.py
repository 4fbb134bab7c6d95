"""Colour and a progress bar on a terminal; plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from kdtr.check.formatting import printable


def say(text: str, colour: str | None = None) -> None:
    """Print `text` as text, whoever wrote it, with its first line in `colour` on a terminal."""
    first, newline, rest = printable(text).partition("\n")
    if colour and sys.stdout.isatty():
        first = click.style(first, fg=colour)
    # Through `sys.stdout` as it is now, which a progress bar redirects to keep lines above itself.
    print(first + newline + rest, flush=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Give a function to call after each of `total` steps."""
    if not sys.stdout.isatty():
        yield lambda: None
        return
    # Imported here, because a piped run need not wait for it.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # Soft wrapping leaves a long replay command in one piece.
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
