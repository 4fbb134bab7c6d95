"""`kdtr show`: look inside a file."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import click
import numpy as np

from kdtr import formats
from kdtr.check.formatting import printable
from kdtr.check.targets.base import TargetError
from kdtr.check.targets.saved import read_outputs
from kdtr.cli.screen import say
from kdtr.cli.text import counted
from kdtr.container import Bundle
from kdtr.errors import FormatError, InputError
from kdtr.fixtures.bundles import from_bundle
from kdtr.fixtures.op import Arrays, Golden
from kdtr.show.differences import Comparison, compare, conformed
from kdtr.show.terminal import Look, draw_comparison, draw_tree
from kdtr.show.text import describe_entries, listed
from kdtr.show.tree import Forest, has_tree, tree_of

_FILE = click.Path(dir_okay=False, path_type=Path)
_PICTURES = (".png", ".svg")


@click.command()
@click.argument("file", type=_FILE)
@click.option("--actual", type=_FILE, help="A port's outputs, to show beside the expected ones.")
@click.option(
    "--request",
    type=click.IntRange(min=0),
    metavar="INDEX",
    help="Which request of the batch to draw.  [default: the first that differs, or 0]",
)
@click.option("--plot", type=_FILE, help="Draw the tree and its mask to this .png or .svg file.")
@click.option(
    "--nodes",
    type=click.IntRange(min=0),
    default=Look.nodes,
    metavar="COUNT",
    help="Print this many nodes, besides those that are accepted or differ; 0 prints all.  "
    f"[default: {Look.nodes}]",
)
@click.option("--ascii", "is_ascii", is_flag=True, help="Use no box-drawing characters.")
def show(
    file: Path,
    actual: Path | None,
    request: int | None,
    plot: Path | None,
    nodes: int,
    is_ascii: bool,
) -> None:
    """List FILE's entries and, if it is a golden, draw its tree.

    In the tree, * marks an accepted node and ! one that differs.
    """
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"{plot}: a plot's name must end in {' or '.join(_PICTURES)}")
    bundle = formats.read(file)
    try:
        golden = _drawable(file, bundle)
    except (FormatError, InputError) as error:
        if actual or plot or request is not None:
            raise InputError(f"{file} has no tree to draw: {error}") from None
        _list(bundle)
        if "meta/op" in bundle:
            say(f"no tree to draw: {error}")
        return
    if request is not None and request >= golden.batch_size:
        raise InputError(f"--request {request}: {file} has {counted(golden.batch_size, 'request')}")

    look = _look(nodes, is_ascii)
    subject: Forest | Comparison
    if actual:
        request, subject, notes = _compared(golden, actual, request)
        lines = draw_comparison(subject, look)
    else:
        request, notes = request or 0, []
        subject = tree_of(golden, golden.outputs, request)
        lines = draw_tree(subject, look)
    title = f"{golden.id}, request {request}" + f" of {golden.batch_size}" * (golden.batch_size > 1)
    if plot:
        _plot(plot, printable(title), subject)
    _list(bundle)
    _say_all(["", title, *notes, ""])
    print(*lines, sep="\n")
    if plot:
        say(f"wrote {plot}")


def _list(bundle: Bundle) -> None:
    _say_all(describe_entries(bundle) or ["no entries"])


def _say_all(lines: Iterable[str]) -> None:
    for line in lines:
        say(line)


def _drawable(file: Path, bundle: Bundle) -> Golden:
    golden = from_bundle(file.stem, bundle)
    if not has_tree(golden):
        raise InputError(f"{golden.op.name} has none")
    if not golden.batch_size:
        raise InputError("the batch is empty")
    return golden


def _compared(golden: Golden, file: Path, request: int | None) -> tuple[int, Comparison, list[str]]:
    """The request to draw, its comparison, and notes on the whole batch."""
    outputs, notes = _read_outputs(golden, file)
    differing = [
        each for each in range(golden.batch_size) if compare(golden, outputs, each).differs
    ]
    if differing:
        notes.append(f"requests that differ: {listed(np.array(differing))}")
    if request is None:
        request = min(differing, default=0)
    return request, compare(golden, outputs, request), notes


def _read_outputs(golden: Golden, file: Path) -> tuple[Arrays, list[str]]:
    try:
        return conformed(golden, read_outputs(golden, file))
    except (InputError, TargetError) as error:
        raise InputError(f"{file}: {error}") from None


def _look(nodes: int, is_ascii: bool) -> Look:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return Look(nodes=nodes)
    return Look(
        colour=not os.environ.get("NO_COLOR"),
        boxes=not is_ascii and sys.stdout.encoding.lower().startswith("utf"),
        nodes=nodes,
        width=shutil.get_terminal_size().columns,
    )


def _plot(path: Path, title: str, subject: Forest | Comparison) -> None:
    try:
        from kdtr.show.plot import plot_comparison, plot_tree
    except ImportError as error:
        raise InputError(f"--plot needs matplotlib: pip install matplotlib ({error})") from None
    if isinstance(subject, Forest):
        plot_tree(path, title, subject)
    else:
        plot_comparison(path, title, subject)
