"""Pictures of trees, their masks, and where an output is off. Importing this needs matplotlib."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from kdtr.files import atomic_write
from kdtr.show.differences import Comparison, renumbered_mask
from kdtr.show.errors import Errors
from kdtr.show.tree import NO_PARENT, Forest

# Blue against vermilion and amber stays apart for the colour-blind.
_PLAIN, _ACCEPTED, _DIFFERS, _LACKING, _INK = "#aab4c0", "#1769aa", "#d5400b", "#f2b632", "#1f2933"
_FILLS = {_PLAIN: "#f3f5f7", _ACCEPTED: "#dcecf9", _DIFFERS: "#fde4d9", _LACKING: "#fdf1d0"}
_CELLS = ("white", _PLAIN, _ACCEPTED, _LACKING, _DIFFERS)  # a later one hides an earlier one
# An error as a multiple of its tolerance: each colour reaches up to its bound.
_RATIOS = {
    "equal, or padding": (0.0, "white"),
    "up to 0.1 of the tolerance": (0.1, "#dde3ea"),
    "within it": (1.0, _PLAIN),
    "up to 10 times it": (10.0, _LACKING),
    "up to 100 times": (100.0, _DIFFERS),
    "more, or NaN": (np.inf, "#5c1400"),
}
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "kdtr", "text.parse_math": False}

_MOST_LEAVES, _MOST_LEVELS = 48, 18  # a larger tree is drawn with dots instead of labels
_FEWEST_ROWS = 6
_LEAF_INCHES, _LEVEL_INCHES, _MASK_INCHES = 0.4, 0.95, 3.6
_MOST_CELLS = 200  # on a side; a larger mask is pooled, so that no cell falls between pixels
_MOST_RULED = 40


class _Room(NamedTuple):
    """What trees that are drawn to one scale need."""

    levels: int
    leaves: int
    has_labels: bool
    inches: tuple[float, float]


def _room(*trees: Forest) -> _Room:
    levels = max(max(tree.depths.values(), default=0) for tree in trees) + 1
    leaves = max(_FEWEST_ROWS, *(sum(not t.children[node] for node in t.depths) for t in trees))
    if levels > _MOST_LEVELS or leaves > _MOST_LEAVES:
        return _Room(levels, leaves, False, (2 * _MASK_INCHES, 2 * _MASK_INCHES))
    width = max(levels * _LEVEL_INCHES + 0.3, _MASK_INCHES + 0.8)
    return _Room(levels, leaves, True, (width, max(leaves * _LEAF_INCHES + 0.8, _MASK_INCHES)))


def plot_comparison(path: Path, title: str, comparison: Comparison) -> None:
    expected, actual = comparison.expected, comparison.actual
    size, room = max(len(expected), len(actual)), _room(expected, actual)
    nodes, twins = np.array(list(comparison.pairs.items()), int).reshape(-1, 2).T
    wanted, given = renumbered_mask(expected, nodes, twins, size), actual.mask(size)
    expected_cells, cells = _cells(expected, size), _cells(actual, size)
    cells[wanted & ~given] = _CELLS.index(_LACKING)
    cells[given & ~wanted] = _CELLS.index(_DIFFERS)
    missing = comparison.missing
    expected_cells[missing] = expected.mask(size)[missing] * _CELLS.index(_LACKING)
    width, height = room.inches
    side = min(height, 1.5 * _MASK_INCHES)
    with _figure(path, title, 2 * width, height + side) as figure:
        above, below = figure.subplots(2, 2, height_ratios=[height, side])
        _draw_tree(above[0], "expected", expected, comparison.marked[0], room, missing)
        _draw_tree(above[1], "actual", actual, comparison.marked[1], room)
        _draw_mask(below[0], "expected mask", expected, expected_cells)
        _draw_mask(below[1], "actual mask", actual, cells)
        keys = {"accepted": _ACCEPTED} if expected.path else {}
        _legend(figure, keys | {"differs, or extra": _DIFFERS, "missing": _LACKING})


def plot_request(
    path: Path, title: str, outputs: Sequence[Errors], request: int, tree: Forest | None
) -> None:
    """A row of maps for each output, one for each two neighbouring axes, and then any tree."""
    rows = [[list(pair) for pair in pairwise(each.axes)] or [each.axes] for each in outputs]
    width = _MASK_INCHES * max((max(2.5, len(row)) for row in rows), default=0)
    heights = [0.85 * _MASK_INCHES] * len(rows)
    if tree is not None:
        tree_width, tree_height = (room := _room(tree)).inches
        side = min(tree_height, 2 * _MASK_INCHES)
        width, heights = max(width, tree_width + side), [*heights, tree_height]
    with _figure(path, title, width, sum(heights)) as figure:
        grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
        for index, (errors, row) in enumerate(zip(outputs, rows, strict=True)):
            cells = grid[index].subgridspec(1, max(map(len, rows)))
            for column, pair in enumerate(row):
                _draw_errors(figure.add_subplot(cells[column]), errors, pair, request)
        if tree is not None:
            cells = grid[-1].subgridspec(1, 2, width_ratios=[tree_width, side])
            marked = {node for each in outputs for node in each.nodes(request)}
            _draw_tree(figure.add_subplot(cells[0]), "tree", tree, marked, room)
            _draw_mask(figure.add_subplot(cells[1]), "mask", tree, _cells(tree, len(tree)))
        if any(each.bounds is not None for each in outputs):
            _legend(figure, {label: colour for label, (_, colour) in _RATIOS.items()})
        elif outputs:
            _legend(figure, {"equal, or padding": "white", "differs": _DIFFERS})
        elif tree and tree.path:
            _legend(figure, {"accepted": _ACCEPTED})


def plot_audit(
    path: Path, title: str, accepted: dict[str, Any], tree: Forest | None, wrong: Collection[int]
) -> None:
    """`accepted` is the part `acceptance` of an audit's JSON report."""
    heights = [2.8] * (2 if "hit_rate" in accepted else 1)
    room = _room(tree) if tree else None
    width, tree_height = room.inches if room else (0, 0)
    heights += [tree_height] * bool(room)
    with _figure(path, title, max(width, 10), sum(heights)) as figure:
        grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
        axes = figure.add_subplot(grid[0, 0] if "hit_rate" in accepted else grid[0, :])
        lengths = accepted["steps_by_length"]
        axes.bar(list(lengths), list(lengths.values()), color=_ACCEPTED)
        axes.set(title="accepted length", xlabel="tokens committed", ylabel="steps")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if "hit_rate" in accepted:
            _draw_drafts([figure.add_subplot(grid[cell]) for cell in (1, 2, 3)], accepted)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        if tree and room:
            _draw_tree(figure.add_subplot(grid[-1, :]), "first faulty tree", tree, wrong, room)
            _legend(figure, {"accepted": _ACCEPTED, "wrong": _DIFFERS})


def _draw_drafts(panels: Sequence[Axes], accepted: dict[str, Any]) -> None:
    budgets, rates, offsets = panels
    kept = {"chain": accepted["chain"], **accepted["by_budget"]}
    colours = [_PLAIN] + [_ACCEPTED] * (len(kept) - 1)
    budgets.bar_label(budgets.bar([*map(str, kept)], [*kept.values()], color=colours), fmt="%.2f")
    budgets.set(title="what other trees would keep, estimated", xlabel="budget")
    budgets.set(ylabel="tokens a step", ymargin=0.12)
    hits, promised = np.array(accepted["hit_rate"]).T, np.array(accepted["promised"]).T
    depths = np.arange(hits.shape[1]) + 1
    for rank, colour in enumerate((_ACCEPTED, _LACKING, _PLAIN)[: len(hits)]):
        rates.plot(depths, hits[rank], "o-", color=colour, markersize=4, label=f"rank {rank}")
        rates.plot(depths, promised[rank], "--", color=colour)
    rates.set(title="hit rate, and the drafter's promise (dashed)", xlabel="depth", ylim=(0, 1.03))
    rates.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    rates.legend(frameon=False, ncols=3)
    counts = accepted["hits_by_offset"]
    colours = [
        _DIFFERS if n > counts[0] else _PLAIN if by else _ACCEPTED for by, n in counts.items()
    ]
    offsets.bar([f"{by:+}" if by else "0" for by in counts], [*counts.values()], color=colours)
    offsets.set(title="a table in step peaks at 0", ylabel="hits of rank 0")
    offsets.set(xlabel="offset of the text from the row's own place")


def _draw_errors(axes: Axes, errors: Errors, pair: list[str], request: int) -> None:
    is_own = errors.spec.batch in errors.axes and errors.spec.batch not in pair
    hidden = [axis for axis in errors.axes if axis not in (*pair, errors.spec.batch)]
    title = errors.field.name + f", request {request}" * is_own
    axes.set_title(title + f"\nworst over {', '.join(hidden)}" * bool(hidden))
    worst = np.atleast_2d(errors.worst(pair, request))
    if not worst.size:
        axes.set_axis_off()
        return
    bounds, colours = zip(*_RATIOS.values(), strict=True)
    levels = np.searchsorted(bounds, worst)
    if errors.bounds is None:
        levels = (worst > 1) * colours.index(_DIFFERS)
    _draw_cells(axes, levels, colours, colours.index(_LACKING))
    rows, columns = ["", "", *pair][-2:]
    axes.set(aspect="auto", xlabel=columns, ylabel=rows)


@contextmanager
def _figure(path: Path, title: str, width: float, height: float) -> Iterator[Figure]:
    # The default style first, because a user's own may send all text through TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height + 0.6), dpi=110, layout="constrained")
        figure.suptitle(title, fontsize=11, fontweight="bold", color=_INK)
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), metadata={"Date": None})


def _legend(figure: Figure, colours: dict[str, str]) -> None:
    keys = [Patch(fc=colour, ec=_PLAIN, label=label) for label, colour in colours.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def _draw_tree(
    axes: Axes,
    title: str,
    tree: Forest,
    differing: Collection[int],
    room: _Room,
    missing: Collection[int] = (),
) -> None:
    levels, leaves, has_labels, _ = room
    places, row, accepted = {}, 0, set(tree.path)
    for node, depth in tree.depths.items():
        places[node] = depth, row  # a first child shares its parent's row, so chains are straight
        row += not tree.children[node]
    for colour, width in (_PLAIN, 1 if has_labels else 0.5), (_ACCEPTED, 2.4):
        elbows = [
            [places[parent], (x - 0.5, places[parent][1]), (x - 0.5, y), (x, y)]
            for node, (x, y) in places.items()
            if (parent := tree.parents[node]) != NO_PARENT
            and ({node, parent} <= accepted) == (colour == _ACCEPTED)
        ]
        axes.add_collection(LineCollection(elbows, colors=colour, linewidths=width, zorder=1))
    colours = {
        node: _DIFFERS if node in differing else _ACCEPTED if node in accepted else _PLAIN
        for node in places
    } | dict.fromkeys(missing, _LACKING)
    if has_labels:
        for node, place in places.items():
            box = {"boxstyle": "round,pad=0.3", "fc": _FILLS[colours[node]], "ec": colours[node]}
            label = _label(tree, node)
            axes.text(*place, label, ha="center", va="center", size=7.5, color=_INK, bbox=box)
    else:
        for colour, size in (_PLAIN, 5), (_ACCEPTED, 16), (_LACKING, 16), (_DIFFERS, 16):
            dots = np.reshape([places[node] for node in places if colours[node] == colour], (-1, 2))
            axes.scatter(dots[:, 0], dots[:, 1], size, colour, linewidths=0, zorder=2)

    margin = 0.5 if has_labels else 0.02 * max(leaves, 25)
    axes.set(xlim=(-0.5, levels - 0.5), ylim=(leaves - 1 + margin, -margin), yticks=[])
    parts = [name[:-1] for name in ("tokens", "scores") if name in tree.arrays]
    key = f" (index: {', '.join(parts)})" if parts and has_labels else ""
    axes.set(title=f"{title}, {len(tree):,} node{'s' * (len(tree) != 1)}{key}", xlabel="depth")
    axes.xaxis.set_major_locator(MaxNLocator(_MOST_LEVELS, integer=True, min_n_ticks=1))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _label(tree: Forest, node: int) -> str:
    lines = [f"{node}: {tree.arrays['tokens'][node]}" if "tokens" in tree.arrays else str(node)]
    if node in tree.defects:
        lines.append("bad parent" if "parents" in tree.arrays else "irregular")
    elif "scores" in tree.arrays:
        lines.append(f"{tree.arrays['scores'][node]:.4g}")
    return "\n".join(lines)


def _cells(tree: Forest, size: int) -> NDArray[Any]:
    """Indices into `_CELLS`."""
    cells = tree.mask(size).astype(np.uint8)
    cells[tree.path] *= _CELLS.index(_ACCEPTED)
    return cells


def _draw_mask(axes: Axes, title: str, tree: Forest, cells: NDArray[Any]) -> None:
    size = len(cells)
    axes.set_title(title if "visibility" in tree.arrays else f"{title}, as the tree implies")
    if not size:
        axes.set_axis_off()
        return
    _draw_cells(axes, cells, _CELLS, _CELLS.index(_LACKING))
    axes.set(xlabel="sees node", ylabel="node", anchor="N")


def _draw_cells(axes: Axes, cells: NDArray[Any], colours: Sequence[str], first_fault: int) -> None:
    """A matrix of indices into `colours`. Where cells are pooled, the highest index shows."""
    steps = [-(-size // _MOST_CELLS) for size in cells.shape]
    pooled = cells
    for dimension, step in enumerate(steps):
        pooled = np.maximum.reduceat(pooled, range(0, cells.shape[dimension], step), dimension)
    bottom, right = (size * step - 0.5 for size, step in zip(pooled.shape, steps, strict=True))
    axes.imshow(
        pooled,
        ListedColormap(list(colours)),
        vmin=0,
        vmax=len(colours) - 1,
        interpolation="nearest",
        extent=(-0.5, right, bottom, -0.5),
    )
    rows, columns = np.nonzero(pooled >= first_fault)
    if min(cells.shape) > _MOST_RULED and len(rows) <= _MOST_CELLS:
        # A few small cells are easy to miss, and a difference must not be.
        found = [colours[cell] for cell in pooled[rows, columns]]
        places = columns * steps[1], rows * steps[0]
        axes.scatter(*places, 14, found, marker="s", clip_on=False, zorder=3)
    axes.set(xlim=(-0.5, right), ylim=(bottom, -0.5))
    for axis, size in zip((axes.yaxis, axes.xaxis), cells.shape, strict=True):
        axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        if size <= _MOST_RULED:
            axis.set_ticks(np.arange(size) - 0.5, minor=True)
            axis.grid(which="minor", color="white", linewidth=1)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_color(_PLAIN)
