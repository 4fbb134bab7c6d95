"""Launcher of `pick_scan.cu` and `pick_select.cu`."""

import numpy as np

from kdtr.gpu.logits.rows import SUMMARY_BYTES, Rows
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Pick
from kdtr.spec.logits import TARGET_PICK


def kernels(dtype: str) -> tuple[Kernel, Kernel]:
    defines = (("ELEMENT", dtype),)
    return Kernel("logits/pick_scan", defines), Kernel("logits/pick_select", defines)


def pick_launches(plan: Plan, rows: Rows) -> list[Launch]:
    num_nodes, temperature, uniform = plan.parameters("num_nodes temperature uniform")
    summaries = np.uint64(plan.workspace(rows.spans * SUMMARY_BYTES))
    scan, select = kernels(rows.logits.dtype)
    arguments = num_nodes, temperature, uniform, summaries, *plan.parameters("target_predict")
    return [
        rows.scan(scan, num_nodes, temperature, summaries),
        Launch(select, (rows.count,), 32, (rows.struct, *arguments)),
    ]


def target_pick(
    logits: CudaArray,
    *,
    num_nodes: CudaArray | None = None,
    temperature: CudaArray | None = None,
    uniform: CudaArray | None = None,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> Pick[CupyArray]:
    """`kdtr.reference.target_pick`, reading the logits once.

    A row that the reference refuses still gets an id in range.

    Args:
        logits: [B, N, V] bfloat16, float16 or float32.
        num_nodes: [B] int32; later rows are padding.
        temperature: [B] float32; 0 picks the argmax.
        uniform: [B, N] float32 in [0, 1), the random numbers to draw by.

    Returns:
        target_predict: [B, N] int32, -1 in padding rows.
    """
    return run_op(
        TARGET_PICK, locals(), lambda plan: pick_launches(plan, Rows(plan["logits"])), Pick
    )
