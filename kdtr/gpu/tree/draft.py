"""The top-k and build kernels back to back."""

from kdtr.gpu.logits.rows import GROUP_TOPS_BYTES, SUMMARY_BYTES, TABLE_ENTRY_BYTES, Rows
from kdtr.gpu.logits.topk import topk_launches
from kdtr.gpu.runtime.arrays import ArrayView, CudaArray, CupyArray
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.build import build_launches
from kdtr.results import Tree
from kdtr.spec.draft import DRAFT_TREE


def _launches(plan: Plan) -> list[Launch]:
    """The table between the two stages lies in scratch memory, after the top-k kernels' own."""
    rows, width = Rows(plan["logits"]), plan.sizes["k"]
    start, entries = rows.spans * (GROUP_TOPS_BYTES + SUMMARY_BYTES), rows.count * width
    table = plan.workspace(start + TABLE_ENTRY_BYTES * entries) + start
    for name, dtype, offset in ("top_log_probs", "float32", 0), ("top_token_ids", "int32", 4):
        plan.values[name] = ArrayView(None, table + offset * entries, (entries,), (4,), dtype, 4)
    return [*topk_launches(plan, rows), *build_launches(plan)]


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
    return run_op(DRAFT_TREE, locals(), _launches, Tree)
