"""Trees and accept results as inference engines lay them out, in numpy.

Every request keeps its N slots. A slot from `num_nodes` on sits at the root's position, sees the
prefix and itself, and is seen by no other. With a `window`, a node at position p sees only
positions above p - window. `kdtr.gpu.layouts` has the same functions as kernels.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.layouts.results import (
    RaggedMask,
    SglangAccept,
    SglangTree,
    TransformersInputs,
    TreeMask,
    TrtllmTree,
)
from kdtr.results import Acceptance, Tree
from kdtr.spec import HostCall, OpSpec
from kdtr.spec import layouts as spec
from kdtr.spec.masks import pack_mask, unpack_mask
from kdtr.spec.values import HostArray, refuse

__all__ = [
    "flashinfer_mask",
    "sglang_accept",
    "sglang_full_mask",
    "sglang_tree",
    "sglang_tree_mask",
    "transformers_inputs",
    "trtllm_tree",
    "vllm_bias",
]


class _Trees(HostCall):
    """A layout's tree, in which only `num_nodes` decides what is padding."""

    def __init__(self, form: OpSpec, arguments: dict[str, Any]) -> None:
        super().__init__(form, spec.from_result(form, "tree", arguments))
        self.slots = self.sizes["N"]
        self._counts = self["num_nodes"][:, None]
        self._real = np.arange(self.slots) < self._counts

    def padded(self, name: str, padding: int = 0) -> NDArray[np.int64]:
        return np.where(self._real, self[name], padding).astype(np.int64, order="C")

    def links(self, name: str) -> NDArray[np.int64]:
        links = self.padded(name, -1)
        refuse(name, links, (links < -1) | (links >= self.slots), "it must be a slot or -1")
        return np.where(links < self._counts, links, -1)

    def positions(self) -> NDArray[np.int64]:
        return np.asarray(self["prefix_len"][:, None] + self.padded("depths"))

    def visible(self) -> NDArray[np.bool_]:
        """[B, N, N]. No row is empty, since a softmax over nothing is NaN."""
        given = unpack_mask(self["visibility"], self.slots)
        given &= self._real[:, :, None] & self._real[:, None]
        return given | np.eye(self.slots, dtype=bool)

    def blocks(self) -> Iterator[NDArray[np.bool_]]:
        """Each request's [N, prefix + N] mask."""
        for visible, prefix in zip(self.visible(), self["prefix_len"].tolist(), strict=True):
            block = np.pad(visible, ((0, 0), (prefix, 0)), constant_values=True)
            if self["window"] is not None:
                depths = visible.sum(axis=1) - 1
                positions = np.concatenate([np.arange(-prefix, 0), depths])  # from the root
                block &= positions > depths[:, None] - self["window"]
            yield block


def _ragged(form: spec.Ragged, arguments: dict[str, Any]) -> RaggedMask[HostArray]:
    trees = _Trees(form.spec, arguments)
    mask, indptr = trees.padded_outputs().values()
    for b, visible in enumerate(trees.blocks()):
        entries = visible.ravel()
        block = entries if form.bits == 1 else np.packbits(entries, bitorder="little")
        indptr[b + 1] = indptr[b] + block.size
        mask[indptr[b] : indptr[b + 1]] = block
    return RaggedMask(mask, indptr)


def sglang_full_mask(
    tree: Tree[HostArray], prefix_len: ArrayLike, max_prefix: int, *, window: int | None = None
) -> RaggedMask[HostArray]:
    """SGLang's FULL_MASK: a bool [N, prefix + N] block a request, then True to the end."""
    return _ragged(spec.SGLANG_FULL_MASK, locals())


def flashinfer_mask(
    tree: Tree[HostArray], prefix_len: ArrayLike, max_prefix: int, *, window: int | None = None
) -> RaggedMask[HostArray]:
    """`sglang_full_mask`'s blocks as FlashInfer's `segment_packbits` packs them, then zeros."""
    return _ragged(spec.FLASHINFER_MASK, locals())


def sglang_tree_mask(tree: Tree[HostArray]) -> TreeMask[HostArray]:
    """SGLang's QLEN_ONLY mask: bool [B * N * N]."""
    return TreeMask(_Trees(spec.SGLANG_TREE_MASK, locals()).visible().ravel())


def vllm_bias(tree: Tree[HostArray]) -> TreeMask[HostArray]:
    """The tree bias of older vLLM releases for each request: float32 [B, N, N] of 0 and -inf."""
    return TreeMask(spec.INFINITE_BIAS[_Trees(spec.VLLM_BIAS, locals()).visible().view(np.uint8)])


def transformers_inputs(
    tree: Tree[HostArray],
    prefix_len: ArrayLike,
    max_prefix: int,
    *,
    dtype: object = "float32",
    left_padded: bool = False,
    window: int | None = None,
) -> TransformersInputs[HostArray]:
    """A 4D additive mask in the model's `dtype`, and positions.

    A request's keys start at column 0. If `left_padded`, its prefix ends at `max_prefix` instead.
    """
    form, (_, seen) = spec.transformers_form(dtype)
    trees = _Trees(form, locals())
    mask, prefixes = trees.padded_outputs()["attention_mask"], trees["prefix_len"]
    for b, block in enumerate(trees.blocks()):
        start = trees["max_prefix"] - prefixes[b] if left_padded else 0
        mask[b, 0, :, start : start + block.shape[1]][block] = seen
    return TransformersInputs(mask, trees.positions())


def sglang_tree(tree: Tree[HostArray], prefix_len: ArrayLike) -> SglangTree[HostArray]:
    """What SGLang's tree builder returns, apart from the mask.

    Padding gets token 0, because SGLang embeds every slot.
    """
    trees = _Trees(spec.SGLANG_TREE, locals())
    tokens = trees.padded("tokens")
    return SglangTree(
        draft_token=tokens.ravel(),
        positions=trees.positions().ravel(),
        retrive_index=np.arange(tokens.size, dtype=np.int64).reshape(tokens.shape),
        retrive_next_token=trees.links("next_token"),
        retrive_next_sibling=trees.links("next_sibling"),
    )


def sglang_accept(
    acceptance: Acceptance[HostArray], *, width: int | None = None
) -> SglangAccept[HostArray]:
    """The committed path as SGLang's verify kernel gives it, cut to `width` nodes (default N).

    A request that commits nothing gets `accept_token_num` -1.
    """
    call = HostCall(
        spec.SGLANG_ACCEPT, spec.from_result(spec.SGLANG_ACCEPT, "acceptance", locals())
    )
    path, slots = call["accepted_path"], call.sizes["N"]
    lengths = np.minimum(call["commit_len"], call.sizes["width"])
    kept = np.arange(slots) < lengths[:, None]
    refuse("accepted_path", path, kept & ((path < 0) | (path >= slots)), "it must be a slot")

    request, step = kept.nonzero()
    nodes = request * slots + path[kept]
    predicts, accept_index, _ = call.padded_outputs().values()
    predicts[nodes] = call["proposed"][kept]
    accept_index[request, step] = nodes
    return SglangAccept(predicts, accept_index, lengths - 1)


def trtllm_tree(tree: Tree[HostArray]) -> TrtllmTree[HostArray]:
    """TensorRT-LLM's packed mask and position offsets."""
    trees = _Trees(spec.TRTLLM_TREE, locals())
    return TrtllmTree(
        pack_mask(trees.visible()).view(np.int32), trees.padded("depths").astype(np.int32)
    )
