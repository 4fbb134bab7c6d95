"""A tree and its mask, or two of each, as a picture. Importing this needs matplotlib."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
from kdtr.show.differences import Comparison
from kdtr.show.tree import NO_PARENT, Forest

# Blue against vermilion and amber stays apart for the colour-blind.
_PLAIN, _ACCEPTED, _DIFFERS, _LACKING, _INK = "#aab4c0", "#1769aa", "#d5400b", "#f2b632", "#1f2933"
_FILLS = {_PLAIN: "#f3f5f7", _ACCEPTED: "#dcecf9", _DIFFERS: "#fde4d9"}
_CELLS = ("white", _PLAIN, _ACCEPTED, _LACKING, _DIFFERS)  # a later one hides an earlier one
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "kdtr", "text.parse_math": False}

_MOST_LEAVES, _MOST_LEVELS = 48, 18  # a larger tree is drawn with dots instead of labels
_FEWEST_ROWS = 6
_LEAF_INCHES, _LEVEL_INCHES, _MASK_INCHES = 0.4, 0.95, 3.6
_MOST_CELLS = 200  # on a side; a larger mask is pooled, so that no cell falls between pixels
_MOST_RULED = 40


def plot_tree(path: Path, title: str, tree: Forest) -> None:
    width, height = _inches([tree])
    side = min(height, 2 * _MASK_INCHES)
    with _figure(path, title, width + side, height) as figure:
        left, right = figure.subplots(1, 2, width_ratios=[width, side])
        _draw_tree(left, "tree", tree, (), [tree])
        _draw_mask(right, "mask", tree, _cells(tree, len(tree)))
        _legend(figure, {"accepted": _ACCEPTED} if tree.path else {})


def plot_comparison(path: Path, title: str, comparison: Comparison) -> None:
    trees = expected, actual = [comparison.expected, comparison.actual]
    size = max(map(len, trees))
    cells = _cells(actual, size)
    cells[expected.mask(size) & ~actual.mask(size)] = _CELLS.index(_LACKING)
    cells[actual.mask(size) & ~expected.mask(size)] = _CELLS.index(_DIFFERS)
    width, height = _inches(trees)
    side = min(height, 1.5 * _MASK_INCHES)
    with _figure(path, title, 2 * width, height + side) as figure:
        above, below = figure.subplots(2, 2, height_ratios=[height, side])
        _draw_tree(above[0], "expected", expected, comparison.by_node, trees)
        _draw_tree(above[1], "actual", actual, comparison.by_node, trees)
        _draw_mask(below[0], "expected mask", expected, _cells(expected, size))
        _draw_mask(below[1], "actual mask", actual, cells)
        keys = {"accepted": _ACCEPTED} if expected.path else {}
        _legend(figure, keys | {"differs, or extra": _DIFFERS, "lacking": _LACKING})


@contextmanager
def _figure(path: Path, title: str, width: float, height: float) -> Iterator[Figure]:
    # The default style first, because a user's own may send all text through TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height + 0.6), dpi=110, layout="constrained")
        figure.suptitle(title, fontsize=11, fontweight="bold", color=_INK)
        yield figure
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), metadata={"Date": None})


def _legend(figure: Figure, colours: dict[str, str]) -> None:
    if keys := [Patch(color=colour, label=label) for label, colour in colours.items()]:
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def _extent(trees: list[Forest]) -> tuple[int, int]:
    """The levels and the leaves that there must be room for."""
    levels = max(max(tree.depths.values(), default=0) for tree in trees) + 1
    leaves = max(sum(not tree.children[node] for node in tree.depths) for tree in trees)
    return levels, max(leaves, _FEWEST_ROWS)


def _has_labels(trees: list[Forest]) -> bool:
    levels, leaves = _extent(trees)
    return levels <= _MOST_LEVELS and leaves <= _MOST_LEAVES


def _inches(trees: list[Forest]) -> tuple[float, float]:
    if not _has_labels(trees):
        return 2 * _MASK_INCHES, 2 * _MASK_INCHES
    levels, leaves = _extent(trees)
    width, height = levels * _LEVEL_INCHES + 0.3, leaves * _LEAF_INCHES + 0.8
    return max(width, _MASK_INCHES + 0.8), max(height, _MASK_INCHES)


def _places(tree: Forest) -> dict[int, tuple[int, int]]:
    """Each node's (depth, row). A first child shares its parent's row, so chains are straight."""
    places, row = {}, 0
    for node, depth in tree.depths.items():
        places[node] = depth, row
        row += not tree.children[node]
    return places


def _draw_tree(
    axes: Axes, title: str, tree: Forest, differing: Collection[int], scale: list[Forest]
) -> None:
    places, accepted = _places(tree), set(tree.path)
    for colour, width in (_PLAIN, 1 if _has_labels(scale) else 0.5), (_ACCEPTED, 2.4):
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
    }
    if _has_labels(scale):
        for node, place in places.items():
            box = {"boxstyle": "round,pad=0.3", "fc": _FILLS[colours[node]], "ec": colours[node]}
            label = _label(tree, node)
            axes.text(*place, label, ha="center", va="center", size=7.5, color=_INK, bbox=box)
    else:
        for colour, size in (_PLAIN, 5), (_ACCEPTED, 16), (_DIFFERS, 16):
            dots = np.reshape([places[node] for node in places if colours[node] == colour], (-1, 2))
            axes.scatter(dots[:, 0], dots[:, 1], size, colour, linewidths=0, zorder=2)

    levels, leaves = _extent(scale)
    margin = 0.5 if _has_labels(scale) else 0.02 * max(leaves, 25)
    axes.set(xlim=(-0.5, levels - 0.5), ylim=(leaves - 1 + margin, -margin), yticks=[])
    parts = [name[:-1] for name in ("tokens", "scores") if name in tree.arrays]
    key = f" (index: {', '.join(parts)})" if parts and _has_labels(scale) else ""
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
    step = -(-size // _MOST_CELLS)
    starts = np.arange(0, size, step)
    pooled = np.maximum.reduceat(np.maximum.reduceat(cells, starts, 0), starts, 1)
    edge = len(starts) * step - 0.5
    axes.imshow(
        pooled,
        ListedColormap(_CELLS),
        vmin=0,
        vmax=len(_CELLS) - 1,
        interpolation="nearest",
        extent=(-0.5, edge, edge, -0.5),
    )
    if size > _MOST_RULED:
        # One small cell is easy to miss, and a difference must not be.
        rows, columns = np.nonzero(pooled >= _CELLS.index(_LACKING))
        colours = [_CELLS[cell] for cell in pooled[rows, columns]]
        axes.scatter(columns * step, rows * step, 14, colours, marker="s", clip_on=False, zorder=3)
    axes.set(xlim=(-0.5, edge), ylim=(edge, -0.5))
    axes.set(xlabel="sees node", ylabel="node", anchor="N")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        if size <= _MOST_RULED:
            axis.set_ticks(np.arange(size) - 0.5, minor=True)
            axis.grid(which="minor", color="white", linewidth=1)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_color(_PLAIN)
