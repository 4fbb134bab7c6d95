"""Launcher of `build.cu`."""

from typing import NamedTuple

import numpy as np

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Tree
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

    Args:
        top_log_probs: [B, D, K] float32, the log-probs of each position's K best tokens.
        top_token_ids: [B, D, K] int32, those tokens.
        root_token: [B] int32.
        budget: the most drafted nodes in a tree; N is budget + 1.
        min_score: the search ends at the first best candidate that scores no more than this.
        pad_token: the token of unused nodes.
        max_nodes: [B] int32 from 1 to N, each request's own limit, root included.

    Returns:
        num_nodes: [B] int32, root included.
        tokens, parents, depths, next_token, next_sibling: [B, N] int32.
        scores: [B, N] float64.
        visibility: [B, N, W] uint32, each node's ancestors and itself, 32 nodes to a word.
    """
    return run_op(TREE_BUILD, locals(), build_launches, Tree)
