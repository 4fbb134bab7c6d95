"""The top-k and build kernels back to back."""

from dataclasses import replace

from kdtr.gpu.logits.rows import Rows
from kdtr.gpu.logits.topk import topk_launches
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.tree.build import build_launches
from kdtr.results import Tree
from kdtr.spec.draft import DRAFT_TREE
from kdtr.spec.logits import DRAFT_TOPK

# As an output, the table between the two stages gets a buffer.
_WITH_TABLE = replace(DRAFT_TREE, outputs=(*DRAFT_TREE.outputs, *DRAFT_TOPK.outputs))


def draft_tree(
    logits: CudaArray,
    root_token: CudaArray,
    budget: int,
    *,
    k: int | None = None,
    min_score: float | None = None,
    pad_token: int = -1,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> Tree[CupyArray]:
    """`kdtr.reference.draft_tree`: the launches of `draft_topk`, then that of `tree_build`.

    Args:
        logits: [B, D, V] bfloat16, float16 or float32.
        root_token: [B] int32.
        budget: the most drafted nodes in a tree; N is budget + 1.
        k: the tokens to keep of each row; by default the least of `budget`, V and 1,024.
        min_score: the search ends at the first best candidate that scores no more than this.
        pad_token: the token of unused nodes.

    Returns:
        num_nodes: [B] int32, root included.
        tokens, parents, depths, next_token, next_sibling: [B, N] int32.
        scores: [B, N] float64.
        visibility: [B, N, W] uint32, each node's ancestors and itself, 32 nodes to a word.
    """
    plan = Plan(_WITH_TABLE, locals())
    return plan.run([*topk_launches(plan, Rows(plan["logits"])), *build_launches(plan)], Tree)
