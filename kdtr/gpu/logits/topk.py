"""Launcher of `topk_scan.cu` and `topk_select.cu`."""

from kdtr.gpu.logits.rows import GROUP_TOPS_BYTES, SCAN_THREADS, SUMMARY_BYTES, Rows
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import TopK
from kdtr.spec.docs import documented
from kdtr.spec.logits import DRAFT_TOPK

SELECT_THREADS = 1024


def kernels(dtype: str) -> tuple[Kernel, Kernel]:
    return (
        Kernel("logits/topk_scan", (("ELEMENT", dtype),), pdl=True),
        Kernel("logits/topk_select", (("ELEMENT", dtype), ("THREADS", SELECT_THREADS)), pdl=True),
    )


def topk_launches(plan: Plan, rows: Rows) -> list[Launch]:
    maxima = plan.workspace(rows.spans * (GROUP_TOPS_BYTES + SUMMARY_BYTES))
    summaries = maxima + rows.spans * GROUP_TOPS_BYTES
    given = {"logits": rows.struct, "span_stats": summaries, "group_maxima": maxima}
    scan, select = kernels(rows.logits.dtype)
    return [
        plan.launch(scan, rows.scan_grid, SCAN_THREADS, **given),
        plan.launch(select, (rows.count if plan.sizes["k"] else 0,), SELECT_THREADS, **given),
    ]


@documented(DRAFT_TOPK)
def draft_topk(
    logits: CudaArray,
    k: int,
    *,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> TopK[CupyArray]:
    """`kdtr.reference.draft_topk`, reading the logits once.

    A row that the reference refuses still gets distinct ids in range.
    """
    return run_op(
        DRAFT_TOPK, locals(), lambda plan: topk_launches(plan, Rows(plan["logits"])), TopK
    )
