"""Launcher of `pick_scan.cu`, `pick_select.cu` and `pick_filter.cu`."""

import numpy as np

from kdtr.gpu.logits.rows import GROUP_TOPS_BYTES, SCAN_THREADS, SUMMARY_BYTES, Rows
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, Struct, c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Pick
from kdtr.spec.docs import documented
from kdtr.spec.logits import TARGET_PICK

_POINTERS = "allowed num_nodes temperature uniform seed top_k top_p min_p"
SAMPLING = c_struct("Sampling", {_POINTERS: np.uint64, "joint_filters": np.int32})
SHARED_SM_WARPS, LEAST_ROW_WARPS = {1: 32, 2: 16}, 8


def kernels(dtype: str, masked: bool = False, top_k: bool = True) -> tuple[Kernel, Kernel, Kernel]:
    defines = ("ELEMENT", dtype), ("MASKED", int(masked))
    return (
        Kernel("logits/pick_scan", defines, pdl=True),
        Kernel("logits/pick_select", defines, pdl=True),
        Kernel("logits/pick_filter", (*defines, ("TOP_K", int(top_k))), pdl=True),
    )


def variant(plan: Plan, rows: Rows) -> tuple[str, bool, bool]:
    """The arguments of `kernels`."""
    return rows.logits.dtype, plan["allowed"] is not None, plan["top_k"] is not None


def sampling(plan: Plan) -> Struct:
    return plan.struct(SAMPLING, uniform=plan.address("uniform"), seed=plan.address("seed"))


def row_threads(rows: Rows, rows_per_sm: int = 1) -> int:
    """Of a CTA that takes a whole row. Up to four such CTAs share an SM."""
    return 32 * min(rows.row_spans, SHARED_SM_WARPS.get(rows_per_sm, LEAST_ROW_WARPS))


def scratch_bytes(plan: Plan, rows: Rows) -> int:
    return rows.spans * (SUMMARY_BYTES + GROUP_TOPS_BYTES * (plan["top_k"] is not None))


def pick_every_row(plan: Plan, rows: Rows, scratch: int, picks: int) -> list[Launch]:
    """`scratch` is the address of `scratch_bytes`, and `picks` that of the answer."""
    scan, select, filtered = kernels(*variant(plan, rows))
    given = {"logits": rows.struct, "sampling": sampling(plan), "span_stats": scratch}
    maxima = 0 if plan["top_k"] is None else scratch + rows.spans * SUMMARY_BYTES
    if any(plan[name] is not None for name in ("top_k", "top_p", "min_p")):
        # Top-k waits on latency, which other CTAs on the SM hide. Top-p alone reads a flat row
        # twice, and with more CTAs the rows in flight would not fit in the L2 cache.
        rows_per_sm = -(-rows.count // device_properties(plan.device).sm_count)
        threads = row_threads(rows, 1 if plan["top_k"] is None else rows_per_sm)
        second = plan.launch(
            filtered, (rows.count,), threads, **given, group_maxima=maxima, target_predict=picks
        )
    else:
        second = plan.launch(select, (rows.count,), 32, **given, target_predict=picks)
    return [plan.launch(scan, rows.scan_grid, SCAN_THREADS, **given, group_maxima=maxima), second]


def pick_launches(plan: Plan, rows: Rows) -> list[Launch]:
    scratch = plan.workspace(scratch_bytes(plan, rows))
    return pick_every_row(plan, rows, scratch, plan["target_predict"].pointer)


@documented(TARGET_PICK)
def target_pick(
    logits: CudaArray,
    *,
    num_nodes: CudaArray | None = None,
    temperature: CudaArray | None = None,
    uniform: CudaArray | None = None,
    allowed: CudaArray | None = None,
    top_k: CudaArray | None = None,
    top_p: CudaArray | None = None,
    min_p: CudaArray | None = None,
    joint_filters: bool = False,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
) -> Pick[CupyArray]:
    """`kdtr.reference.target_pick`. Without top-k, top-p or min-p, it reads the logits once.

    A row that the reference refuses still gets an id in range.
    """
    return run_op(
        TARGET_PICK, locals(), lambda plan: pick_launches(plan, Rows(plan["logits"])), Pick
    )
