"""Rounding or bug: whether errors are more than the rounded replay explains (docs/appendix.md)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kdtr.audit.replay.rows import FLIP_MARGIN, MARGIN, Row
from kdtr.audit.replay.sampling import RISK

STAKES = 0.9 * 0.5 ** np.arange(8)
MEDIAN_ROWS = 8  # in a smaller tree, one flip too easily moves the median


class Errors(NamedTuple):
    sizes: dict[Row, float]  # of every row that was judged
    outliers: list[Row]  # those beyond their tolerance
    wrong: list[Row]  # the outliers of the steps at fault. None, if rounding may explain them
    in_doubt: bool = False  # they are more than rounding explains on average


def set_tolerances(rows: Sequence[Row]) -> tuple[float, float]:
    """For rows of one type. Returns the usual tolerance, and the error that is proof by itself."""
    noises = [row.noise for row in rows]
    typical = float(np.median(noises))
    for row in rows:
        row.tolerance = max(MARGIN * max(row.noise, typical), FLIP_MARGIN * row.flips)
    return MARGIN * typical, MARGIN * max(*noises, 2 * typical)


def _is_moved(tree: list[Row], sizes: dict[Row, float], usual: float) -> bool:
    """Whether most of a tree is off. Only a flip in the text before it, or at its root, does that.

    Such a flip moves every row. So the rows that flips move least show what it may do, and the
    others' tolerances, which also allow for flips of their own, are too wide for this question.
    """
    shared = FLIP_MARGIN * float(np.quantile([row.flips for row in tree], 0.25))
    median = float(np.median([sizes[row] for row in tree]))
    return len(tree) >= MEDIAN_ROWS and median > max(usual, shared)


def judge(sizes: dict[Row, float], rounded: dict[Row, float], usual: float, proof: float) -> Errors:
    """`rounded` has the same measure of the rounded replay, and `usual` is a typical tolerance.

    One flipped expert moves a whole subtree, so the unit of evidence is a tree and not a node.
    """
    outliers = [row for row, size in sizes.items() if size > row.tolerance]
    if not outliers:
        return Errors(sizes, [], [])
    units: defaultdict[object, list[Row]] = defaultdict(list)
    for row in sizes:
        units[row.step if row.step.tokens else row].append(row)
    shares = np.array([np.mean([sizes[r] > r.tolerance for r in each]) for each in units.values()])
    expected = {row: size > max(usual, FLIP_MARGIN * row.flips) for row, size in rounded.items()}
    rates = [np.mean([expected[row] for row in each]) for each in units.values()]
    moved, moved_by_rounding = (
        [_is_moved(each, measure, usual) for each in units.values()] for measure in (sizes, rounded)
    )
    unseen = min(1 / len(units), 2 ** (-1 - outliers[0].history.request.precision.bits / 2))
    allowed = 2 * np.array([rates, moved_by_rounding]).mean(axis=1, keepdims=True) + unseen
    excess = np.array([shares, moved]) / allowed - 1
    wealth = np.log1p(STAKES[:, None, None] * excess).cumsum(axis=2).reshape(-1, len(units))
    too_many = np.logaddexp.reduce(wealth).max() >= np.log(len(wealth) / RISK)
    enough = np.median(shares[shares > 0]) / 3 if too_many else np.inf
    wrong = [
        row
        for share, unit in zip(shares, units.values(), strict=True)
        if share >= enough or max(sizes[row] for row in unit) > proof
        for row in unit
        if sizes[row] > row.tolerance
    ]
    wrong.sort(key=lambda row: row.step.index)
    return Errors(sizes, outliers, wrong, bool(excess.mean(axis=1).max() > 0))
