"""Layouts with a fixed number of entries for each node."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.layouts.formats import accept_width, fields
from kdtr.layouts.results import SglangAccept, SglangTree, TrtllmTree
from kdtr.layouts.trees import Trees
from kdtr.reference.inputs import Arguments, refuse
from kdtr.reference.masks import pack_mask
from kdtr.results import Acceptance, Tree


def sglang_tree(tree: Tree[Any], prefix_len: ArrayLike) -> SglangTree[NDArray[Any]]:
    """What SGLang's tree builder returns, apart from the mask.

    Padding gets token 0, because SGLang embeds every slot.
    """
    trees = Trees(tree, "tokens", "depths", "next_token", "next_sibling")
    tokens = trees.values("tokens")
    return SglangTree(
        draft_token=tokens.ravel(),
        positions=(trees.prefixes(prefix_len)[:, None] + trees.values("depths")).ravel(),
        retrive_index=np.arange(tokens.size, dtype=np.int64).reshape(tokens.shape),
        retrive_next_token=trees.links("next_token"),
        retrive_next_sibling=trees.links("next_sibling"),
    )


def sglang_accept(
    acceptance: Acceptance[Any], *, width: int | None = None
) -> SglangAccept[NDArray[Any]]:
    """The committed path as SGLang's verify kernel gives it, cut to `width` nodes (default N).

    A request that commits nothing gets `accept_token_num` -1.
    """
    given = fields("acceptance", acceptance, "accepted_path", "proposed", "commit_len")
    arguments = Arguments()
    path = arguments.integers("accepted_path", given["accepted_path"], "B N")
    proposed = arguments.integers("proposed", given["proposed"], "B N")
    batch, slots = path.shape
    width = accept_width(width, batch, slots)
    lengths = np.minimum(arguments.counts("commit_len", given["commit_len"], "B", slots), width)
    kept = np.arange(slots) < lengths[:, None]
    refuse("accepted_path", path, kept & ((path < 0) | (path >= slots)), "it must be a slot")

    request, step = kept.nonzero()
    nodes = request * slots + path[kept]
    predicts = np.zeros(batch * slots, np.int32)
    predicts[nodes] = proposed[kept]
    accept_index = np.full((batch, width), -1, np.int32)
    accept_index[request, step] = nodes
    return SglangAccept(predicts, accept_index, lengths - 1)


def trtllm_tree(tree: Tree[Any]) -> TrtllmTree[NDArray[Any]]:
    """TensorRT-LLM's packed mask and position offsets."""
    trees = Trees(tree, "visibility", "depths")
    return TrtllmTree(
        pack_mask(trees.visible()).view(np.int32), trees.values("depths").astype(np.int32)
    )
