"""The top-k and build kernels back to back."""

from kdtr.gpu.logits.rows import GROUP_TOPS_BYTES, SUMMARY_BYTES, TABLE_ENTRY_BYTES, Rows
from kdtr.gpu.logits.topk import topk_launches
from kdtr.gpu.runtime.arrays import ArrayView, CudaArray, CupyArray
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.gpu.tree.build import build_launches
from kdtr.results import Tree
from kdtr.spec.docs import documented
from kdtr.spec.logits import DRAFT_TREE


def _launches(plan: Plan) -> list[Launch]:
    """The table between the two stages lies in scratch memory, after the top-k kernels' own."""
    rows, width = Rows(plan["logits"]), plan.sizes["k"]
    start, entries = rows.spans * (GROUP_TOPS_BYTES + SUMMARY_BYTES), rows.count * width
    table = plan.workspace(start + TABLE_ENTRY_BYTES * entries) + start
    for name, dtype, offset in ("top_log_probs", "float32", 0), ("top_token_ids", "int32", 4):
        plan.values[name] = ArrayView(None, table + offset * entries, (entries,), (4,), dtype, 4)
    return [*topk_launches(plan, rows), *build_launches(plan)]


@documented(DRAFT_TREE)
def draft_tree(
    logits: CudaArray,
    root_token: CudaArray,
    budget: int,
    *,
    k: int | None = None,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: CudaArray | None = None,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> Tree[CupyArray]:
    """`kdtr.reference.draft_tree`: the launches of `draft_topk`, then that of `tree_build`."""
    return run_op(DRAFT_TREE, locals(), _launches, Tree)
