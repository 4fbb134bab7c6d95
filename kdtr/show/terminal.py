"""A tree, or two side by side, as lines for a terminal. No text from a file is in them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from typing import NamedTuple

import click
import numpy as np

from kdtr.show.differences import LISTS, Comparison, counted_part
from kdtr.show.text import listed
from kdtr.show.tree import Forest

_COLUMNS = {"tokens": "token", "scores": "score", "target_predict": "target"}
_MOST_LEVELS = 16  # of indentation; a deeper node gives its depth as a number
_LAST_ROWS = 4
_GAP = "    "
_BOXES = str.maketrans("|`+-", "│└├─")


@dataclass(frozen=True)
class Look:
    colour: bool = False
    boxes: bool = False  # box-drawing characters instead of ASCII
    nodes: int = 40  # drawn besides those that are accepted or differ; 0 draws all
    width: int | None = None  # two trees that would be wider go one above the other


class _Row(NamedTuple):
    text: str
    colour: str | None = None
    stays: bool = False  # kept when the middle of a long drawing is cut


def draw_tree(tree: Forest, look: Look, differing: Collection[int] = ()) -> Iterator[str]:
    yield from _printed([_rows(tree, sorted(differing), look)], look)
    for name in LISTS:
        if name in tree.arrays:
            yield f"{name}: {listed(counted_part(tree, name))}"


def draw_comparison(comparison: Comparison, look: Look) -> Iterator[str]:
    trees = {"expected": comparison.expected, "actual": comparison.actual}
    sides = [
        [_Row(title, stays=True), *_rows(tree, marked, look)]
        for (title, tree), marked in zip(trees.items(), comparison.marked, strict=True)
    ]
    if look.width is None or sum(map(_width, sides)) + len(_GAP) <= look.width:
        yield from _printed(sides, look)
    else:
        yield from (*_printed(sides[:1], look), "", *_printed(sides[1:], look))
    yield ""
    yield from comparison.overall
    lines = list(comparison.lines())
    yield from lines[: look.nodes or None]
    if look.nodes and len(lines) > look.nodes:
        yield f"and {len(lines) - look.nodes:,} more differences"


def _rows(tree: Forest, differing: Collection[int], look: Look) -> list[_Row]:
    if not len(tree):
        return [_Row("no nodes")]
    marked = list(islice(differing, look.nodes or None))
    wanted = {*range(len(tree))[: look.nodes or None], *tree.path, *marked} & tree.depths.keys()
    shown = {each for node in wanted for each in tree.ancestors(node)}
    hidden = tree.hanging(tree.depths.keys() - shown)
    accepted, columns = set(tree.path), [name for name in _COLUMNS if name in tree.arrays]

    table = [["   node", *(_COLUMNS[name] for name in columns), ""]]
    styles: list[tuple[str | None, bool]] = [(None, True)]
    for node, branch in _branches(tree, shown):
        marks = f"{'!' if node in differing else ' '}{'*' if node in accepted else ' '}"
        notes = [tree.defects.get(node), hidden[node] and f"+{hidden[node]:,} below"]
        table.append(
            [
                f"{marks} {branch.translate(_BOXES) if look.boxes else branch}{node}",
                *(_cell(tree.arrays[name][node]) for name in columns),
                ", ".join(note for note in notes if note),
            ]
        )
        colour = "red" if node in differing else "green" if node in accepted else None
        styles.append((colour, node in marked))
    rows = [_Row(text, *style) for text, style in zip(_aligned(table), styles, strict=True)]
    if left_out := len(tree) - len(shown):
        rows.append(_Row(f"   {left_out:,} more nodes (--nodes 0 draws all)"))
    return rows


def _cell(value: np.generic) -> str:
    if value.dtype.kind != "f":
        return str(value)
    return format(value, ".4f" if value == 0 or 1e-4 <= abs(value.item()) < 1e6 else ".3e")


def _branches(tree: Forest, shown: set[int]) -> Iterator[tuple[int, str]]:
    """The shown nodes in depth-first order, each with the lines that lead to it."""
    last_child = {tree.parents[node]: node for node in sorted(shown)}
    trunks: list[str] = []
    for node, depth in tree.depths.items():
        if node not in shown:
            continue
        is_last = last_child[tree.parents[node]] == node
        trunks[depth:] = ["  " if is_last else "| "]
        lead = "".join(trunks[1:depth][: _MOST_LEVELS - 1])
        if depth > _MOST_LEVELS:
            yield node, f"{lead}  (depth {depth}) "
        else:
            yield node, lead + ("`-" if is_last else "+-") if depth else ""


def _aligned(table: list[list[str]]) -> Iterator[str]:
    first, *widths, _ = (max(map(len, column)) for column in zip(*table, strict=True))
    for head, *numbers, notes in table:
        yield "  ".join([head.ljust(first), *map(str.rjust, numbers, widths), notes]).rstrip()


def _width(rows: list[_Row]) -> int:
    return max(len(row.text) for row in rows)


def _printed(sides: list[list[_Row]], look: Look) -> Iterator[str]:
    """The sides in columns. A path hundreds of nodes long loses its middle."""
    lines = list(zip_longest(*sides, fillvalue=_Row("")))
    widths = [_width(side) for side in sides]

    def is_kept(index: int) -> bool:
        is_short = not look.nodes or len(lines) <= 3 * look.nodes + 2 * _LAST_ROWS
        is_middle = look.nodes < index < len(lines) - _LAST_ROWS
        return is_short or not is_middle or any(row.stays for row in lines[index])

    for kept, run in groupby(range(len(lines)), is_kept):
        if not kept:
            yield f"   ... {len(list(run)):,} rows (--nodes 0 draws all)"
            continue
        for index in run:
            cells = zip(lines[index], widths, strict=True)
            yield _GAP.join(_painted(row, width, look) for row, width in cells).rstrip()


def _painted(row: _Row, width: int, look: Look) -> str:
    text = click.style(row.text, fg=row.colour) if look.colour and row.colour else row.text
    return text + " " * (width - len(row.text))
