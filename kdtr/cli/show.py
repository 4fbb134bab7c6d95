"""`kdtr show`: look inside a file."""

import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import click
import numpy as np

from kdtr import formats
from kdtr.check.conform import judge_reply
from kdtr.check.formatting import printable
from kdtr.check.targets.base import TargetError
from kdtr.check.targets.saved import read_outputs
from kdtr.cli.text import counted, say
from kdtr.errors import FormatError, InputError
from kdtr.fixtures.bare_trees import read_tree
from kdtr.fixtures.bundles import from_bundle
from kdtr.fixtures.op import Arrays, Golden
from kdtr.fixtures.verdict import Grade, Verdict
from kdtr.show.differences import compare, conformed
from kdtr.show.errors import Errors, errors_of
from kdtr.show.terminal import Look, draw_comparison, draw_tree
from kdtr.show.text import describe_entries, listed
from kdtr.show.tree import Forest, answers_with_tree, has_tree, tree_of

_FILE = click.Path(path_type=Path)  # or a folder of .npy files
_PICTURES = (".png", ".svg")


@click.command()
@click.argument("file", type=_FILE)
@click.option("--actual", type=_FILE, help="A port's outputs, to show beside the expected ones.")
@click.option(
    "--request",
    type=click.IntRange(min=0),
    metavar="INDEX",
    help="Which request of the batch to draw.  [default: the one that fails, or 0]",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the tree and its mask, or where --actual is off, to this .png or .svg file.",
)
@click.option(
    "--nodes",
    type=click.IntRange(min=0),
    default=Look.nodes,
    metavar="COUNT",
    help="Print this many nodes, besides those that are accepted or differ; 0 prints all.  "
    f"[default: {Look.nodes}]",
)
@click.option("--prefix", metavar="NAME", help="Which bare tree to draw, if FILE has several.")
@click.option("--ascii", "is_ascii", is_flag=True, help="Use no box-drawing characters.")
def show(
    file: Path,
    actual: Path | None,
    request: int | None,
    plot: Path | None,
    nodes: int,
    prefix: str | None,
    is_ascii: bool,
) -> None:
    """List FILE's entries and, if it is a golden or a bare tree, draw its tree.

    In the tree, * marks an accepted node and ! one that differs.
    """
    if plot:
        plotting(plot)
    look = _look(nodes, is_ascii)
    if parents := read_tree(file, prefix):
        if actual or request:
            raise InputError(f"{file} is a bare tree, with no outputs and no further request")
        tree = Forest({}, parents, {}, [])
        title = f"{printable(prefix or file.stem)}: {counted(len(tree), 'node')}"
        print(title, "", *_drawn(title, tree, [], 0, look, plot), sep="\n")
        if plot:
            say(f"wrote {plot}")
        return
    if prefix is not None:
        raise InputError(f"--prefix chooses a bare tree, but {file} has none")
    bundle = formats.read(file)
    entries = describe_entries(bundle) or ["no entries"]
    try:
        golden = from_bundle(file.stem, bundle)
        if not (actual or has_tree(golden)):
            raise InputError(f"{golden.op.name} has none")
        if not golden.batch_size:
            raise InputError("the batch is empty")
    except (FormatError, InputError) as error:
        if actual or plot or request is not None:
            lack = "nothing to compare with" if actual else "no tree to draw"
            raise InputError(f"{file} has {lack}: {error}") from None
        lack = f"no tree to draw: {error}"
        print(*map(printable, [*entries, lack] if "meta/op" in bundle else entries), sep="\n")
        return
    if request is not None and request >= golden.batch_size:
        raise InputError(f"--request {request}: {file} has {counted(golden.batch_size, 'request')}")

    if actual:
        notes, lines = _compared(golden, actual, request, look, plot)
    else:
        notes = [_title(golden, request or 0)]
        lines = _drawn(notes[0], tree_of(golden, golden.outputs, request or 0), [], 0, look, plot)
    print(*map(printable, [*entries, "", *notes, ""]), *lines, sep="\n")
    if plot:
        say(f"wrote {plot}")


def _title(golden: Golden, request: int | None) -> str:
    which = f", request {request}" + f" of {golden.batch_size}" * (golden.batch_size > 1)
    return printable(golden.id) + which * (request is not None)


def _drawn(
    title: str,
    tree: Forest | None,
    errors: list[Errors],
    request: int,
    look: Look,
    plot: Path | None,
) -> list[str]:
    """The lines of a tree, in which the nodes with errors are marked. Writes any plot."""
    if plot:
        plotting(plot).plot_request(plot, title, errors, request, tree)
    marked = {node for found in errors for node in found.nodes(request)}
    return [] if tree is None else [*draw_tree(tree, look, marked), *[""] * bool(errors)]


def _compared(
    golden: Golden, file: Path, request: int | None, look: Look, plot: Path | None
) -> tuple[list[str], list[str]]:
    """A title with notes on the whole batch, and the lines that compare one request."""
    try:
        reply = read_outputs(golden, file)
        verdict = _verdict(golden, reply)
        outputs, notes = conformed(golden, reply, verdict.grade is Grade.ERROR)
    except (InputError, TargetError) as error:
        raise InputError(f"{file}: {error}") from None
    spec, as_trees = golden.op.spec, answers_with_tree(golden)
    graded = f"graded {verdict.grade}" + f": {verdict.detail}" * bool(verdict.detail)
    if request is None:  # the first request that differs may only break a tie another way
        request = verdict.request
    if golden.op.chance and as_trees:
        request = request or 0
        title, walked = _title(golden, request), tree_of(golden, outputs, request)
        alone = "the answer is random, so the port's is drawn alone"
        return [title, *notes, graded, alone], _drawn(title, walked, [], request, look, plot)
    errors = [
        errors_of(golden, outputs, field)
        for field in spec.outputs
        if field.name in outputs and not (as_trees and spec.batch_axis(field) is not None)
    ]
    differing = {each for found in errors for each in found.requests()}
    if as_trees:
        differing |= {b for b in range(golden.batch_size) if compare(golden, outputs, b).differs}
    if differing:
        notes.insert(0, f"requests that differ: {listed(np.array(sorted(differing)))}")
    notes.append(graded)
    if request is None:
        request = min(differing, default=0)

    lines = [line for found in errors for line in found.describe(request)]
    is_equal = not lines
    has_requests = has_tree(golden) or any(spec.batch in found.axes for found in errors)
    title = _title(golden, request if has_requests else None)
    if as_trees:
        comparison = compare(golden, outputs, request)
        lines = [*draw_comparison(comparison, look), *lines]
        is_equal &= not comparison.differs
        if plot:
            plotting(plot).plot_comparison(plot, title, comparison)
    else:
        tree = tree_of(golden, golden.outputs, request) if has_tree(golden) else None
        lines = [*_drawn(title, tree, errors, request, look, plot), *lines]
    if is_equal and verdict.grade is Grade.WRONG and not differing:
        lines.append("no single value is out of tolerance: the grade above says what is wrong")
    elif is_equal:
        lines.append("no differences in the outputs that were compared")
    return [title, *notes], lines


def _verdict(golden: Golden, reply: Arrays) -> Verdict:
    try:
        return judge_reply(golden, reply, False)[0]
    except (InputError, TargetError) as error:
        return Verdict(Grade.ERROR, str(error))


def _look(nodes: int, is_ascii: bool) -> Look:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return Look(nodes=nodes)
    return Look(
        colour=not os.environ.get("NO_COLOR"),
        boxes=not is_ascii and sys.stdout.encoding.lower().startswith("utf"),
        nodes=nodes,
        width=shutil.get_terminal_size().columns,
    )


def plotting(path: Path) -> ModuleType:
    if path.suffix.lower() not in _PICTURES:
        raise InputError(f"{path}: a plot's name must end in {' or '.join(_PICTURES)}")
    try:
        import kdtr.show.plot as plot
    except ImportError as error:
        raise InputError(f"--plot needs matplotlib: pip install matplotlib ({error})") from None
    return plot
