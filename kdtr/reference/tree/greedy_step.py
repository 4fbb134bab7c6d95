"""Build and accept in one call, for predictions that are known beforehand."""

from typing import Any

from numpy.typing import ArrayLike, NDArray

from kdtr.reference.tree.accept import tree_accept
from kdtr.reference.tree.build import tree_build
from kdtr.results import Step


def greedy_step(
    top_log_probs: ArrayLike,
    top_token_ids: ArrayLike,
    root_token: ArrayLike,
    budget: int,
    target_predict: ArrayLike,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: ArrayLike | None = None,
    max_commit: ArrayLike | None = None,
) -> Step[NDArray[Any]]:
    """`tree_build`, then `tree_accept` on its trees with `target_predict` [B, budget + 1]."""
    tree = tree_build(
        top_log_probs, top_token_ids, root_token, budget, min_score=min_score, pad_token=pad_token
    )
    walk = tree_accept(
        tree.tokens,
        tree.next_token,
        tree.next_sibling,
        tree.num_nodes,
        target_predict,
        stop_tokens=stop_tokens,
        max_commit=max_commit,
    )
    return Step(**vars(tree), **vars(walk))
