"""Bad input is an InputError that names its cause."""

import re

import numpy as np
import pytest

from kdtr import InputError
from kdtr.reference import (
    build_ddtree_tree_from_topk,
    follow_verified_tree,
    greedy_step,
    tree_accept,
    tree_build,
)

DRAFT = {
    "top_log_probs": [[[-1.0, -2]]],
    "top_token_ids": [[[5, 6]]],
    "root_token": [1],
    "budget": 2,
}
TREE = {
    "tokens": [[1, 5, 6]],
    "next_token": [[1, -1, -1]],
    "next_sibling": [[-1, 2, -1]],
    "num_nodes": [3],
    "target_predict": [[5, 0, 0]],
}


def refusal(words):
    return pytest.raises(InputError, match=re.escape(words))


def table(*shape):
    return {"top_log_probs": np.zeros(shape), "top_token_ids": np.zeros(shape, int)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"top_log_probs": [[[-1, np.nan]]]}, "top_log_probs[0, 0, 1] is nan"),
        ({"top_log_probs": [[[np.inf, 0]]]}, "top_log_probs[0, 0, 0] is inf"),
        ({"top_log_probs": [[[0, 1e300]]]}, "top_log_probs[0, 0, 1] is inf"),
        ({"top_log_probs": [[["a", "b"]]]}, "top_log_probs must hold numbers, not text"),
        ({"top_log_probs": [[[0.0], [0, 0]]]}, "top_log_probs is not an array"),
        ({"top_log_probs": [[-1.0, -2]]}, "shape [1, 2], but should be [B, D, K]"),
        ({"top_log_probs": [[[5, 6]]], "top_token_ids": [[[-1.0, -2]]]}, "swapped"),
        ({"top_token_ids": [[[5]]]}, "should be [B=1, D=1, K=2]"),
        (
            {"top_token_ids": [[[5.0, 6]]]},
            "top_token_ids has type float64, but should be an integer type",
        ),
        ({"top_token_ids": [[[5, 2**31]]]}, "top_token_ids[0, 0, 1] is 2147483648"),
        ({"root_token": [1, 2]}, "root_token has shape [2]"),
        ({"budget": -1}, "budget must be from 0 to 4096, not -1"),
        ({"budget": 4097}, "budget must be from 0 to 4096, not 4097"),
        ({"budget": 2.0}, "budget must be an integer"),
        ({"budget": True}, "budget must be an integer"),
        ({"min_score": np.nan}, "min_score must not be NaN"),
        ({"min_score": "low"}, "min_score must be a real number"),
        ({"pad_token": 2**31}, "pad_token must be from"),
        (table(1, 65, 1), "depth D must be from 0 to 64"),
        (table(1, 1, 1025), "width K must be from 0 to 1024"),
    ],
)
def test_build(change, words):
    with refusal(words):
        tree_build(**DRAFT | change)
    with refusal(words):
        greedy_step(**DRAFT | change, target_predict=[[5, 0, 0]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"next_token": [[3, -1, -1]]}, "next_token[0, 0] is 3: out of range"),
        ({"next_sibling": [[-1, -2, -1]]}, "next_sibling[0, 1] is -2: out of range"),
        ({"num_nodes": [2]}, "next_sibling[0, 1] is 2: out of range"),
        ({"next_token": [[1, 0, -1]]}, "next_token[0, 1] is 0: a cycle"),
        ({"next_sibling": [[-1, 2, 1]]}, "next_sibling[0, 2] is 1: a cycle"),
        ({"next_token": [[-1, -1, 1]]}, "node 1 form a cycle"),
        ({"num_nodes": [4]}, "num_nodes[0] is 4"),
        ({"num_nodes": [-1]}, "num_nodes[0] is -1"),
        ({"max_commit": [-1]}, "max_commit[0] is -1"),
        ({"max_commit": [1, 1]}, "max_commit has shape [2]"),
        ({"stop_tokens": [[1]]}, "stop_tokens has shape [1, 1]"),
        ({"target_predict": [[5, 0]]}, "target_predict has shape [1, 2]"),
        ({"tokens": np.zeros((1, 0), int)}, "N must be from 1 to 4097"),
        ({"tokens": np.zeros((1, 4098), int)}, "N must be from 1 to 4097"),
    ],
)
def test_accept(change, words):
    with refusal(words):
        tree_accept(**TREE | change)


def test_swapped_tables_of_one_request():
    with refusal("swapped"):
        build_ddtree_tree_from_topk([[5, 6]], [[-1.0, -2.0]], 2)


@pytest.mark.parametrize(
    ("child_maps", "posterior", "words"),
    [
        ([], [1], "a tree needs a root"),
        ([{5: 1}, {}], [5], "2 nodes and posterior 1 tokens"),
        ([{5: 1}, {6: 0}], [5, 6], "child_maps[1] leads to 0"),
        ([{5: 2}, {}], [5, 6], "child_maps[0] leads to 2"),
        ([{}], [0.5], "posterior has type float64, but should be an integer type"),
    ],
)
def test_follow(child_maps, posterior, words):
    with refusal(words):
        follow_verified_tree(child_maps, posterior)
