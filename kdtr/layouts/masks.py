"""Masks with an entry for each pair of a node and a key."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import integer
from kdtr.layouts.formats import FLASHINFER, SGLANG, VLLM_BIAS, Ragged, transformers_bias
from kdtr.layouts.results import RaggedMask, TransformersInputs, TreeMask
from kdtr.layouts.trees import Trees
from kdtr.results import Tree


def _after_prefix(visible: NDArray[np.bool_], prefix: int) -> NDArray[np.bool_]:
    return np.pad(visible, ((0, 0), (prefix, 0)), constant_values=True)


def _ragged(
    form: Ragged, tree: Tree[Any], prefix_len: ArrayLike, max_prefix: int
) -> RaggedMask[NDArray[Any]]:
    trees = Trees(tree, "visibility")
    max_prefix = integer("max_prefix", max_prefix, 0)
    prefixes = trees.prefixes(prefix_len, max_prefix)
    mask = np.full(form.capacity(trees.batch, trees.slots, max_prefix), form.filler, form.dtype)
    indptr = np.zeros(trees.batch + 1, form.index_dtype)
    for b, visible in enumerate(trees.visible()):
        entries = _after_prefix(visible, prefixes[b]).ravel()
        block = entries if form.bits == 1 else np.packbits(entries, bitorder="little")
        indptr[b + 1] = indptr[b] + block.size
        mask[indptr[b] : indptr[b + 1]] = block
    return RaggedMask(mask, indptr)


def sglang_full_mask(
    tree: Tree[Any], prefix_len: ArrayLike, max_prefix: int
) -> RaggedMask[NDArray[Any]]:
    """SGLang's FULL_MASK: a bool [N, prefix + N] block a request, then True to the end."""
    return _ragged(SGLANG, tree, prefix_len, max_prefix)


def flashinfer_mask(
    tree: Tree[Any], prefix_len: ArrayLike, max_prefix: int
) -> RaggedMask[NDArray[Any]]:
    """`sglang_full_mask`'s blocks as FlashInfer's `segment_packbits` packs them, then zeros."""
    return _ragged(FLASHINFER, tree, prefix_len, max_prefix)


def sglang_tree_mask(tree: Tree[Any]) -> TreeMask[NDArray[Any]]:
    """SGLang's QLEN_ONLY mask: bool [B * N * N]."""
    return TreeMask(Trees(tree, "visibility").visible().ravel())


def vllm_bias(tree: Tree[Any]) -> TreeMask[NDArray[Any]]:
    """vLLM's tree bias for each request: float32 [B, N, N] of 0 and -inf."""
    return TreeMask(VLLM_BIAS[Trees(tree, "visibility").visible().view(np.uint8)])


def transformers_inputs(
    tree: Tree[Any],
    prefix_len: ArrayLike,
    max_prefix: int,
    *,
    dtype: object = "float32",
    left_padded: bool = False,
) -> TransformersInputs[NDArray[Any]]:
    """A 4D additive mask in the model's `dtype`, and positions.

    A request's keys start at column 0. If `left_padded`, its prefix ends at `max_prefix` instead.
    """
    trees = Trees(tree, "visibility", "depths")
    max_prefix = integer("max_prefix", max_prefix, 0)
    prefixes = trees.prefixes(prefix_len, max_prefix)
    hidden, seen = bias = transformers_bias(dtype)
    mask = np.full((trees.batch, 1, trees.slots, max_prefix + trees.slots), hidden, bias.dtype)
    for b, visible in enumerate(trees.visible()):
        block = _after_prefix(visible, prefixes[b])
        start = max_prefix - prefixes[b] if left_padded else 0
        mask[b, 0, :, start : start + block.shape[1]][block] = seen
    return TransformersInputs(mask, prefixes[:, None] + trees.values("depths"))
