"""Tables on either side of each condition under which the builder selects in parallel."""

import numpy as np
import pytest
from device import assert_exact, run, sweep
from hypothesis import strategies as st

from kdtr.fixtures.registry import OPS
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs import tables

pytestmark = pytest.mark.gpu

# Around each switch of kernel, and so of the room for candidates.
BUDGETS = st.sampled_from((32, 33, 64, 80, 81, 256, 257, 768, 769, 1024)) | st.integers(33, 300)


def untouched(draw, table, row, rank):
    pass


def unsorted(draw, table, row, rank):
    table[row, rank] = table[row, 0] * draw(st.sampled_from((0, 0.5, 1 - 2**-23)))


def positive(draw, table, row, rank):
    table[row, 0] = 2.0 ** draw(st.integers(-149, 1))


def fine(draw, table, row, rank):
    """Leading entries whose low bits a sum may or may not hold."""
    exponent = draw(st.integers(-60, -18))
    for each in table[: row + 1]:
        each[0] = max(each[0], -(2.0**exponent) * (1 + draw(st.integers(0, 2**23 - 1)) / 2**23))


def zeros(draw, table, row, rank):
    for each in table[: row + 1]:
        each[: 1 + rank % 2] = [draw(st.sampled_from((-0.0, 0.0))) for _ in range(1 + rank % 2)]


def plateau(draw, table, row, rank):
    """Ties, from a few to more than the block can list."""
    table[row:, : rank + 1] = table[row:, :1]


def masked(draw, table, row, rank):
    table[row:, rank:] = -np.inf


def distant(draw, table, row, rank):
    table[row, rank:] -= 2.0 ** draw(st.integers(2, 127))


CHANGES = untouched, unsorted, positive, fine, zeros, plateau, masked, distant


@st.composite
def drafts(draw, change):
    rng = Rng(draw(st.integers(0, 2**32 - 1)))
    depth = draw(st.sampled_from((1, 2, 3, 6, 15, 64)))
    width = draw(st.sampled_from((2, 3, 8, 33, 100, 1024 if depth < 4 else 40)))
    grid = draw(st.sampled_from((4, 16, 2**22)))
    table = tables.falling(rng, (1, depth, width), draw(st.sampled_from((0.25, 1, 3))), 1.5, grid)
    table = (table * draw(st.sampled_from((1, 1, 1 / 3, 1 / 64, 7)))).astype(np.float32)
    change(draw, table[0], draw(st.integers(0, depth - 1)), draw(st.integers(0, min(width - 1, 9))))
    inputs = tables.draft(rng, table, draw(BUDGETS))
    if draw(st.integers(0, 4)) == 4:
        inputs["min_score"] = np.array(-draw(st.integers(0, 32)) / 4, np.float32)
    return inputs


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("examples", [25, pytest.param(500, marks=pytest.mark.hardware)])
def test_the_tree_is_the_references(change, examples):
    sweep("tree_build", drafts(change), examples)


@pytest.mark.parametrize("budget", [33, 100])
def test_only_the_first_chain_scores_minus_zero(budget):
    row = [-0.0, -0.0, *-np.arange(1, 11) / 2]
    inputs = tables.draft(Rng(0), [[row, row]], budget)
    outputs = run("tree_build", inputs)
    assert np.signbit(outputs["scores"][0, 1:7]).tolist() == [True] * 2 + [False] * 4
    assert_exact(OPS["tree_build"].golden("", "", inputs), outputs)
