"""The build and accept kernels back to back."""

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.accept import accept_launches
from kdtr.gpu.tree.build import build_launches
from kdtr.results import Step
from kdtr.spec.tree import GREEDY_STEP


def greedy_step(
    top_log_probs: CudaArray,
    top_token_ids: CudaArray,
    root_token: CudaArray,
    budget: int,
    target_predict: CudaArray,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    stop_tokens: CudaArray | None = None,
    max_commit: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Step[CupyArray]:
    """`kdtr.reference.greedy_step` in two launches; the tree never leaves the device.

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
    return run_op(
        GREEDY_STEP, locals(), lambda plan: build_launches(plan) + accept_launches(plan), Step
    )
