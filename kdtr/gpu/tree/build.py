"""Launcher of `build.cu`."""

from typing import NamedTuple

import numpy as np

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Tree
from kdtr.spec.docs import documented
from kdtr.spec.limits import MAX_GPU_BUDGET
from kdtr.spec.tree import TREE_BUILD

STEP_ARRAYS = c_struct("StepArrays", {"prefix_len max_commit positions": np.uint64})


class _Variant(NamedTuple):
    most_budget: int
    threads: int
    kernel: Kernel


def _variant(budget: int, threads: int, bins: int, share: int, kilobytes: int) -> _Variant:
    defines = {
        "MAX_NODES": budget + 1,
        "THREADS": threads,
        "PARALLEL": int(budget > SERIAL_BUDGET),
        "BINS": bins,
        "SHARE": share,
        "SHARED_BYTES": kilobytes << 10,
    }
    kernel = Kernel("tree/build", tuple(defines.items()), kilobytes << 10, pdl=True)
    return _Variant(budget, threads, kernel)


SERIAL_BUDGET = 32  # up to here, popping nodes one by one is the quicker
VARIANTS = (
    _variant(SERIAL_BUDGET, threads=256, bins=32, share=1, kilobytes=18),
    _variant(80, threads=512, bins=32, share=1, kilobytes=32),
    _variant(256, threads=1024, bins=32, share=1, kilobytes=40),
    _variant(MAX_GPU_BUDGET, threads=1024, bins=64, share=3, kilobytes=84),
)


def build_launch(plan: Plan, kernel: Kernel, threads: int) -> Launch:
    """Of `build.cu` or `build_lattice.cu`."""
    return plan.launch(
        kernel,
        (plan.sizes["B"],),
        threads,
        max_nodes=plan.address("max_nodes"),
        depth=plan.size("D"),
        width=plan.size("K"),
        min_score=np.nan if plan["min_score"] is None else plan["min_score"],
        step=plan.struct(STEP_ARRAYS) if "positions" in plan.outputs else np.zeros(1, STEP_ARRAYS),
    )


def build_launches(plan: Plan) -> list[Launch]:
    variant = next(each for each in VARIANTS if plan["budget"] <= each.most_budget)
    return [build_launch(plan, variant.kernel, variant.threads)]


@documented(TREE_BUILD)
def tree_build(
    top_log_probs: CudaArray,
    top_token_ids: CudaArray,
    root_token: CudaArray,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    max_nodes: CudaArray | None = None,
    out: object = None,
    stream: object = None,
) -> Tree[CupyArray]:
    """`kdtr.reference.tree_build` in one launch, equal to it in every bit.

    NaN and +inf in a table, which the reference refuses, count as -inf. `max_nodes` is read on the
    device, and clamped.
    """
    return run_op(TREE_BUILD, locals(), build_launches, Tree)
