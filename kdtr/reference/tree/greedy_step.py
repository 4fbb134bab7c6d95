"""Build and accept in one call, for predictions that are known beforehand."""

from numpy.typing import ArrayLike

from kdtr.reference.tree.accept import tree_accept
from kdtr.reference.tree.build import tree_build
from kdtr.results import Step
from kdtr.spec.tree import GREEDY_STEP, TREE_ACCEPT, UNIFORM_BUILD
from kdtr.spec.values import HostArray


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
) -> Step[HostArray]:
    """`tree_build`, then `tree_accept` on its trees.

    Args:
        top_log_probs: [B, D, K] float32, the log-probs of each position's K best tokens.
        top_token_ids: [B, D, K] int32, those tokens.
        root_token: [B] int32.
        budget: the most drafted nodes in a tree; N is budget + 1.
        target_predict: [B, N] int32, the target model's next token after each node.
        min_score: the search ends at the first best candidate that scores no more than this.
        pad_token: the token of unused nodes.
        stop_tokens: [S] int32; the commit ends after the first of these.
        max_commit: [B] int32, the most tokens to commit.

    Returns:
        num_nodes: [B] int32, root included.
        tokens, parents, depths, next_token, next_sibling: [B, N] int32.
        scores: [B, N] float64.
        visibility: [B, N, W] uint32, each node's ancestors and itself, 32 nodes to a word.
        accepted_path, proposed: [B, N] int32.
        accept_len, commit_len: [B] int32.
    """
    values = dict(locals())
    for spec, function in ((UNIFORM_BUILD, tree_build), (TREE_ACCEPT, tree_accept)):
        values |= vars(function(**{field.name: values[field.name] for field in spec.inputs}))
    return Step(**{field.name: values[field.name] for field in GREEDY_STEP.outputs})
