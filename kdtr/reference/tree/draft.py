"""From a drafter's logits to a tree, as the DDTree authors' builder goes."""

from numpy.typing import ArrayLike

from kdtr.reference.logits import draft_topk
from kdtr.reference.tree.build import tree_build
from kdtr.results import Tree
from kdtr.spec import HostCall
from kdtr.spec.draft import DRAFT_TREE
from kdtr.spec.values import HostArray


def draft_tree(
    logits: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    *,
    k: int | None = None,
    min_score: float | None = None,
    pad_token: int = -1,
) -> Tree[HostArray]:
    """`draft_topk`, then `tree_build` on its table.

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
    call = HostCall(DRAFT_TREE, locals())
    table = vars(draft_topk(call["logits"], call.sizes["k"]))
    return tree_build(
        **table, root_token=root_token, budget=budget, min_score=min_score, pad_token=pad_token
    )
