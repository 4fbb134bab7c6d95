"""The lattice's reference, against brute force and against `tree_build`."""

from itertools import product

import numpy as np
import pytest

from kdtr import InputError
from kdtr.reference import tree_build, tree_build_lattice

# Ties, both zeros, masks, and entries so far apart that float64 sums round.
VALUES = [0.0, -0.0, -0.5, -1, -1, -1.25, -(2.0**-54), -(2.0**-53), -(2.0**60), -np.inf]


def every_candidate(edges):
    depth, width, _ = edges.shape
    for length in range(1, depth + 1):
        for columns in product(range(width), repeat=length):
            score = 0.0
            for row, edge in enumerate(zip((0, *columns), columns, strict=False)):
                score += float(edges[row][edge])
            yield score, columns


@pytest.mark.parametrize("seed", range(60))
def test_the_nodes_are_the_first_of_all_candidates_sorted(seed):
    rng = np.random.default_rng(seed)
    depth, width, budget = rng.integers(0 if seed < 10 else 2, [5, 5, 60]).tolist()
    edges = rng.choice(VALUES, (depth, width, width)).astype(np.float32)
    edges[:1, 1:] = np.nan
    ids = np.arange(depth * width).reshape(depth, width)
    floor, most = (None, -1.5, -np.inf)[seed % 3], (budget + 1, budget // 2 + 1)[seed % 2]
    tree = tree_build_lattice(
        edges[None], ids[None], [99], budget, min_score=floor, max_nodes=[most]
    )

    ordered = sorted(every_candidate(edges), key=lambda each: (-each[0], each[1]))
    best = [(0.0, ()), *(each for each in ordered if floor is None or each[0] > floor)][:most]
    scores, paths = zip(*best, strict=True)
    count = len(best)
    assert tree.num_nodes[0] == count
    assert tree.scores[0, :count].tobytes() == np.array(scores).tobytes()
    assert tree.tokens[0, 1:count].tolist() == [ids[len(p) - 1, p[-1]] for p in paths[1:]]
    assert tree.parents[0, 1:count].tolist() == [paths.index(p[:-1]) for p in paths[1:]]


@pytest.mark.parametrize("grid", [2, 1024])
def test_equal_rows_give_the_tree_of_tree_build(grid):
    rng = np.random.default_rng(grid)
    table = np.sort(rng.integers(0, 4 * grid, (8, 15, 16))) / -grid
    table[::2, :, 5:] = -np.inf
    rest = rng.integers(0, 1000, table.shape), np.arange(8), 100
    lattice = tree_build_lattice(table[:, :, None].repeat(16, axis=2), *rest)
    np.testing.assert_equal(vars(lattice), vars(tree_build(table, *rest)))


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (
            np.full((1, 1, 2, 2), 0.5),
            {},
            "edge_log_probs[0, 0, 0, 0] is 0.5: log-probs are at most 0",
        ),
        (np.full((1, 1, 2, 2), np.nan), {}, "edge_log_probs[0, 0, 0, 0] is nan"),
        (np.zeros((1, 1, 3, 2)), {}, "shape [1, 1, 3, 2], but should be [B=1, D=1, K=3, K=3]"),
        (np.zeros((1, 1, 65, 65)), {}, "the lattice's width K must be from 0 to 64, not 65"),
        (np.zeros((1, 1, 2, 2)), {"max_nodes": [0]}, "max_nodes[0] is 0: it must be from 1 to 4"),
        (np.zeros((1, 1, 2, 2)), {"max_nodes": [5]}, "max_nodes[0] is 5: it must be from 1 to 4"),
    ],
)
def test_refusals_name_the_cause(edges, options, message):
    with pytest.raises(InputError) as refusal:
        tree_build_lattice(edges, [[[1, 2]]], [0], 3, **options)
    assert message in str(refusal.value)
