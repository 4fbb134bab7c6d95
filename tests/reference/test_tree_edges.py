"""Edge cases with their answers written out."""

import dataclasses
from math import inf

import ml_dtypes
import numpy as np
import pytest

from kdtr.reference import (
    build_ddtree_tree_from_topk,
    follow_verified_tree,
    tree_accept,
    tree_build,
)


def build(table, budget, **options):
    """The token at row d and rank r is 10 * (d + 1) + r."""
    depth, width = np.shape(table)
    ids = 10 * np.arange(1, depth + 1)[:, None] + np.arange(width)
    return build_ddtree_tree_from_topk(table, ids, budget, **options)


@pytest.mark.parametrize(
    ("min_score", "tokens"),
    [(None, [10, 11, 12, 13]), (-inf, [10, 11, 12]), (-3, [10]), (-1, []), (inf, [])],
)
def test_min_score_ends_the_search(min_score, tokens):
    tree = build([[-1, -3, -2, -inf]], 4, min_score=min_score)
    assert tree.node_token_ids.tolist() == tokens


def test_one_request_in_full():
    tree = build([[-1.0, -2], [-1, -2]], 3)
    assert tree.node_depths.tolist() == [1, 2, 1]
    assert tree.parents == [-1, 0, 1, 0]
    assert tree.child_maps == [{10: 1, 11: 3}, {20: 2}, {}, {}]
    assert tree.visibility.dtype == bool
    assert tree.visibility.tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]]
    assert follow_verified_tree(tree.child_maps, [10, 20, 7, 8]) == ([0, 1, 2], 7)
    assert follow_verified_tree(tree.child_maps, [[11, 20, 7, 8]]) == ([0, 3], 8)
    assert follow_verified_tree(tree.child_maps, [20, 20, 7, 8]) == ([0], 20)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_log_probs_become_float32(dtype):
    table = np.array([[-0.1]], dtype)
    assert build(table, 1).scores[1] == float(table.astype(np.float32)[0, 0])


def test_the_largest_budget():
    assert len(build(np.zeros((13, 2)), 4096).parents) == 4097


def test_pad_token_and_frozen_result():
    tree = tree_build([[[-1.0]]], [[[5]]], [9], 3, pad_token=0)
    assert tree.tokens.tolist() == [[9, 5, 0, 0]]
    with pytest.raises(dataclasses.FrozenInstanceError):
        tree.tokens = None


@pytest.mark.parametrize(("first", "siblings"), [(1, [-1, 2, -1]), (2, [-1, -1, 1])])
def test_equal_siblings_give_the_highest_node(first, siblings):
    walk = tree_accept([[1, 5, 5]], [[first, -1, -1]], [siblings], [3], [[5, 6, 7]])
    assert walk.accepted_path.tolist() == [[0, 2, -1]]
    assert walk.proposed.tolist() == [[5, 7, -1]]
    assert build_ddtree_tree_from_topk([[-1.0, -2]], [[5, 5]], 2).child_maps[0] == {5: 2}


@pytest.mark.parametrize(("count", "limit"), [(0, 2), (2, 0)])
def test_a_padded_request_is_not_read(count, limit):
    walk = tree_accept([[1, 5]], [[77, 1]], [[0, 0]], [count], [[5, 6]], max_commit=[limit])
    assert walk.accepted_path.tolist() == walk.proposed.tolist() == [[-1, -1]]
    assert walk.accept_len.tolist() == walk.commit_len.tolist() == [0]
