"""Masks with an entry for each pair of a node and a key."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.layouts.results import RaggedMask, TransformersInputs, TreeMask
from kdtr.layouts.trees import Trees
from kdtr.results import Tree
from kdtr.spec import layouts as spec
from kdtr.spec.values import HostArray


def _after_prefix(visible: NDArray[np.bool_], prefix: int) -> NDArray[np.bool_]:
    return np.pad(visible, ((0, 0), (prefix, 0)), constant_values=True)


def _ragged(form: spec.Ragged, arguments: dict[str, Any]) -> RaggedMask[HostArray]:
    trees = Trees(form.spec, arguments)
    mask, indptr = trees.padded_outputs().values()
    for b, visible in enumerate(trees.visible()):
        entries = _after_prefix(visible, trees["prefix_len"][b]).ravel()
        block = entries if form.bits == 1 else np.packbits(entries, bitorder="little")
        indptr[b + 1] = indptr[b] + block.size
        mask[indptr[b] : indptr[b + 1]] = block
    return RaggedMask(mask, indptr)


def sglang_full_mask(
    tree: Tree[HostArray], prefix_len: ArrayLike, max_prefix: int
) -> RaggedMask[HostArray]:
    """SGLang's FULL_MASK: a bool [N, prefix + N] block a request, then True to the end."""
    return _ragged(spec.SGLANG_FULL_MASK, locals())


def flashinfer_mask(
    tree: Tree[HostArray], prefix_len: ArrayLike, max_prefix: int
) -> RaggedMask[HostArray]:
    """`sglang_full_mask`'s blocks as FlashInfer's `segment_packbits` packs them, then zeros."""
    return _ragged(spec.FLASHINFER_MASK, locals())


def sglang_tree_mask(tree: Tree[HostArray]) -> TreeMask[HostArray]:
    """SGLang's QLEN_ONLY mask: bool [B * N * N]."""
    return TreeMask(Trees(spec.SGLANG_TREE_MASK, locals()).visible().ravel())


def vllm_bias(tree: Tree[HostArray]) -> TreeMask[HostArray]:
    """vLLM's tree bias for each request: float32 [B, N, N] of 0 and -inf."""
    return TreeMask(spec.INFINITE_BIAS[Trees(spec.VLLM_BIAS, locals()).visible().view(np.uint8)])


def transformers_inputs(
    tree: Tree[HostArray],
    prefix_len: ArrayLike,
    max_prefix: int,
    *,
    dtype: object = "float32",
    left_padded: bool = False,
) -> TransformersInputs[HostArray]:
    """A 4D additive mask in the model's `dtype`, and positions.

    A request's keys start at column 0. If `left_padded`, its prefix ends at `max_prefix` instead.
    """
    form, (_, seen) = spec.transformers_form(dtype)
    trees = Trees(form, locals())
    mask, prefixes = trees.padded_outputs()["attention_mask"], trees["prefix_len"]
    for b, visible in enumerate(trees.visible()):
        block = _after_prefix(visible, prefixes[b])
        start = trees["max_prefix"] - prefixes[b] if left_padded else 0
        mask[b, 0, :, start : start + block.shape[1]][block] = seen
    return TransformersInputs(mask, trees.positions())
