"""Launcher of `topk_scan.cu` and `topk_select.cu`."""

from typing import Any

import numpy as np

from kdtr.arguments import MAX_DEPTH, MAX_WIDTH, integer
from kdtr.gpu.logits.rows import GROUP_TOPS_BYTES, SUMMARY_BYTES, Rows, given_rows
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.results import TopK

SELECT_THREADS = 512


def kernels(dtype: str) -> tuple[Kernel, Kernel]:
    return (
        Kernel("logits/topk_scan", (("ELEMENT", dtype),)),
        Kernel("logits/topk_select", (("ELEMENT", dtype), ("THREADS", SELECT_THREADS))),
    )


def add_draft_topk(plan: Plan, rows: Rows, k: int) -> None:
    _, depth, vocabulary = rows.shape
    plan.sizes["D"] = integer("the depth D", depth, 0, MAX_DEPTH)
    plan.sizes["K"] = k = integer("k", k, 0, min(vocabulary, MAX_WIDTH))
    outputs = (
        plan.output("top_log_probs", "float32", "B D K"),
        plan.output("top_token_ids", "int32", "B D K"),
    )
    tops = plan.workspace(rows.spans * (GROUP_TOPS_BYTES + SUMMARY_BYTES)).pointer
    scratch = (np.uint64(tops + rows.spans * GROUP_TOPS_BYTES), np.uint64(tops))
    scan, select = kernels(rows.dtype)
    arguments = (rows.packed, *scratch, np.int32(k), *map(pointer, outputs))
    plan.launches += [
        rows.scan(scan, *scratch),
        Launch(select, (rows.count if k else 0,), SELECT_THREADS, arguments),
    ]


def draft_topk(
    logits: Any, k: int, *, out: object = None, stream: object = None, workspace: Any = None
) -> TopK[Any]:
    """`kdtr.reference.draft_topk`, reading the logits once.

    A row that the reference refuses still gets distinct ids in range.
    """
    plan = Plan({"logits": logits, "workspace": workspace}, out, stream)
    add_draft_topk(plan, given_rows(plan, "B D V"), k)
    return plan.run(TopK)
