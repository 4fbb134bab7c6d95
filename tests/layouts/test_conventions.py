"""Each layout against literal values, and against a reader that indexes it as its engine does."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from layout_scenes import call, scene

from kdtr import layouts, reference

SIZES = [1, 2, 31, 32, 33, 65]
PREFIXES = [5, 0, 3, 16, 9]


@pytest.fixture
def pair():
    """Root 7 with children 10 and 11, and 20 below 10; then root 8 with child 10, underfull."""
    log_probs = [[[-1, -1.5], [-1, -9]], [[-1, -9], [-9, -9]]]
    return reference.tree_build(log_probs, [[[10, 11], [20, 21]]] * 2, [7, 8], 3, min_score=-5)


def accept(tree, predicted, **options):
    links = tree.tokens, tree.next_token, tree.next_sibling, tree.num_nodes
    return reference.tree_accept(*links, predicted, **options)


def lists(result, dtype):
    assert {array.dtype.name for array in vars(result).values()} == {dtype}
    return {name: array.tolist() for name, array in vars(result).items()}


def test_sglang_tree(pair):
    assert lists(layouts.sglang_tree(pair, [2, 2**31 - 1]), "int64") == {
        "draft_token": [7, 10, 11, 20, 8, 10, 0, 0],
        "positions": [2, 3, 3, 4, 2**31 - 1, 2**31, 2**31 - 1, 2**31 - 1],
        "retrive_index": [[0, 1, 2, 3], [4, 5, 6, 7]],
        "retrive_next_token": [[1, 3, -1, -1], [1, -1, -1, -1]],
        "retrive_next_sibling": [[-1, 2, -1, -1], [-1, -1, -1, -1]],
    }


def test_a_lowered_count_gives_the_layout_of_a_smaller_tree(pair):
    result = layouts.sglang_tree(dataclasses.replace(pair, num_nodes=[2, 0]), [2, 1])
    assert result.draft_token.tolist() == [7, 10, 0, 0, 0, 0, 0, 0]
    assert result.positions.tolist() == [2, 3, 2, 2, 1, 1, 1, 1]
    assert result.retrive_next_token.tolist() == [[1, -1, -1, -1], [-1] * 4]
    assert (result.retrive_next_sibling == -1).all()


@pytest.mark.parametrize(
    ("limits", "width", "predicts", "index", "number"),
    [
        ({}, None, [10, 20, 0, 53, 10, 55, 0, 0], [[0, 1, 3, -1], [4, 5, -1, -1]], [2, 1]),
        ({}, 2, [10, 20, 0, 0, 10, 55, 0, 0], [[0, 1], [4, 5]], [1, 1]),
        ({"stop_tokens": [10]}, 2, [10, 0, 0, 0, 10, 0, 0, 0], [[0, -1], [4, -1]], [0, 0]),
        (
            {"max_commit": [0, 9]},
            5,
            [0] * 4 + [10, 55, 0, 0],
            [[-1] * 5, [4, 5, -1, -1, -1]],
            [-1, 1],
        ),
    ],
)
def test_sglang_accept(pair, limits, width, predicts, index, number):
    acceptance = accept(pair, [[10, 20, 52, 53], [10, 55, 56, 57]], **limits)
    assert lists(layouts.sglang_accept(acceptance, width=width), "int32") == {
        "predicts": predicts,
        "accept_index": index,
        "accept_token_num": number,
    }


def test_flat_masks(pair):
    entries = "11000 11100 11010 11101 1000 1100 0010 0001".replace(" ", "")
    full = layouts.sglang_full_mask(pair, [1, 0], 2)
    assert (full.mask.dtype, full.indptr.dtype) == (bool, np.int64)
    assert full.mask.tolist() == [bit == "1" for bit in entries] + [True] * 12
    assert full.indptr.tolist() == [0, 20, 36]

    packed = layouts.flashinfer_mask(pair, [1, 0], 2)
    assert (packed.mask.dtype, packed.indptr.dtype) == (np.uint8, np.int32)
    assert packed.mask.tolist() == [0b11100011, 0b10101100, 0b1011, 0b00110001, 0b10000100, 0]
    assert packed.indptr.tolist() == [0, 3, 5]


def test_trtllm_tree(pair):
    assert lists(layouts.trtllm_tree(pair), "int32") == {
        "packed_mask": [[[1], [3], [5], [11]], [[1], [3], [4], [8]]],
        "position_offsets": [[0, 1, 1, 2], [0, 1, 0, 0]],
    }


def ancestry(tree, b):
    """Who sees whom, from the parents and not from the packed mask."""
    visible = np.eye(tree.parents.shape[1], dtype=bool)
    for node in range(1, tree.num_nodes[b]):
        visible[node] |= visible[tree.parents[b, node]]
    return visible


@pytest.mark.parametrize("slots", SIZES)
def test_tree_only_masks(slots):
    tree = scene(slots, PREFIXES)["tree"]
    wanted = np.array([ancestry(tree, b) for b in range(len(PREFIXES))])
    equal = np.testing.assert_array_equal
    equal(layouts.sglang_tree_mask(tree).mask, wanted.ravel(), strict=True)
    equal(layouts.vllm_bias(tree).mask, np.where(wanted, 0, -np.inf).astype("f4"), strict=True)
    words, keys = layouts.trtllm_tree(tree).packed_mask, np.arange(slots)
    equal(words[..., keys // 32] >> keys % 32 & 1, wanted)


@pytest.mark.parametrize(
    ("slots", "window"),
    [*((slots, None) for slots in SIZES), *((33, window) for window in (1, 2, 3, 8, 2**31 - 1))],
)
def test_masks_as_their_kernels_index_them(slots, window):
    arguments = scene(slots, PREFIXES, 20) | {"window": window}
    names = "sglang_full_mask", "flashinfer_mask", "transformers_inputs"
    full, packed, dense = (call(layouts, name, arguments) for name in names)
    for b, prefix in enumerate(PREFIXES):
        wanted = np.hstack([np.ones((slots, prefix), bool), ancestry(arguments["tree"], b)])
        for row in wanted if window else ():  # it keeps the last tokens of a node's own path
            row[row.nonzero()[0][:-window]] = False
        query, key = np.indices(wanted.shape)
        entry = query * (prefix + slots) + key
        assert full.indptr[b] == slots * (b * slots + sum(PREFIXES[:b]))
        assert (full.mask[full.indptr[b] + entry] == wanted).all()
        assert packed.indptr[b + 1] - packed.indptr[b] == (wanted.size + 7) // 8
        assert (packed.mask[packed.indptr[b] + entry // 8] >> entry % 8 & 1 == wanted).all()
        assert ((dense.attention_mask[b, 0, query, key] == 0) == wanted).all()


@pytest.mark.parametrize("left_padded", [False, True])
@pytest.mark.parametrize("dtype", ["float32", np.dtype("float16"), ml_dtypes.bfloat16])
def test_transformers_inputs(pair, dtype, left_padded):
    result = layouts.transformers_inputs(pair, [2, 1], 2, dtype=dtype, left_padded=left_padded)
    second = "011000 011100 010010 010001" if left_padded else "110000 111000 100100 100010"
    entries = f"111000 111100 111010 111101 {second}".replace(" ", "")
    lowest = float(ml_dtypes.finfo(dtype).min)
    assert (result.attention_mask.dtype, result.attention_mask.shape) == (dtype, (2, 1, 4, 6))
    assert result.attention_mask.ravel().tolist() == [0 if e == "1" else lowest for e in entries]
    assert result.position_ids.dtype == np.int64
    assert result.position_ids.tolist() == [[2, 3, 3, 4], [1, 2, 1, 1]]


def test_no_row_is_empty_whatever_the_visibility(pair):
    blind = dataclasses.replace(pair, visibility=np.zeros((2, 4, 1), np.int32))
    assert (layouts.sglang_tree_mask(blind).mask.reshape(2, 4, 4) == np.eye(4)).all()
