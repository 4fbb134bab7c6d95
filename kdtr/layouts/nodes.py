"""Layouts with a fixed number of entries for each node."""

import numpy as np
from numpy.typing import ArrayLike

from kdtr.layouts.results import SglangAccept, SglangTree, TrtllmTree
from kdtr.layouts.trees import Trees
from kdtr.results import Acceptance, Tree
from kdtr.spec import HostCall
from kdtr.spec import layouts as spec
from kdtr.spec.masks import pack_mask
from kdtr.spec.values import HostArray, refuse


def sglang_tree(tree: Tree[HostArray], prefix_len: ArrayLike) -> SglangTree[HostArray]:
    """What SGLang's tree builder returns, apart from the mask.

    Padding gets token 0, because SGLang embeds every slot.
    """
    trees = Trees(spec.SGLANG_TREE, locals())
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
    trees = Trees(spec.TRTLLM_TREE, locals())
    return TrtllmTree(
        pack_mask(trees.visible()).view(np.int32), trees.padded("depths").astype(np.int32)
    )
