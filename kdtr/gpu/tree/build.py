"""Launcher of `tree_build.cu`."""

from typing import Any, NamedTuple

import numpy as np

from kdtr.arguments import (
    MAX_GPU_BUDGET,
    SWAPPED_TABLE,
    check_table_size,
    integer,
    mask_words,
    real,
)
from kdtr.errors import InputError
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.results import Tree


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
    kernel = Kernel("tree/build", tuple(defines.items()), kilobytes << 10, starts_early=True)
    return _Variant(budget, threads, kernel)


SERIAL_BUDGET = 32  # up to here, popping nodes one by one is the quicker
VARIANTS = (
    _variant(SERIAL_BUDGET, threads=256, bins=32, share=1, kilobytes=18),
    _variant(80, threads=512, bins=32, share=1, kilobytes=32),
    _variant(256, threads=1024, bins=32, share=1, kilobytes=40),
    _variant(MAX_GPU_BUDGET, threads=1024, bins=64, share=3, kilobytes=84),
)


def add_tree_build(plan: Plan, budget: int, min_score: float | None, pad_token: int) -> None:
    budget = integer("budget on the GPU", budget, 0, MAX_GPU_BUDGET)
    if "int" in plan.dtype("top_log_probs") and "float" in plan.dtype("top_token_ids"):
        raise InputError(SWAPPED_TABLE)
    inputs = (
        plan.input("top_log_probs", "float32", "B D K"),
        plan.input("top_token_ids", "int32", "B D K"),
        plan.input("root_token", "int32", "B"),
    )
    sizes = plan.sizes
    check_table_size(sizes["D"], sizes["K"])
    scalars = (
        np.int32(sizes["D"]),
        np.int32(sizes["K"]),
        np.int32(budget),
        np.float64(np.nan if min_score is None else real("min_score", min_score)),
        np.int32(integer("pad_token", pad_token)),
    )
    sizes.update(N=budget + 1, W=mask_words(budget + 1))
    outputs = (
        plan.output("num_nodes", "int32", "B"),
        plan.output("tokens", "int32", "B N"),
        plan.output("parents", "int32", "B N"),
        plan.output("depths", "int32", "B N"),
        plan.output("scores", "float64", "B N"),
        plan.output("next_token", "int32", "B N"),
        plan.output("next_sibling", "int32", "B N"),
        plan.output("visibility", "uint32", "B N W"),
    )
    arguments = (*map(pointer, inputs), *scalars, *map(pointer, outputs))
    variant = next(each for each in VARIANTS if budget <= each.most_budget)
    plan.launches.append(Launch(variant.kernel, (sizes["B"],), variant.threads, arguments))


def tree_build(
    top_log_probs: Any,
    top_token_ids: Any,
    root_token: Any,
    budget: int,
    *,
    min_score: float | None = None,
    pad_token: int = -1,
    out: object = None,
    stream: object = None,
) -> Tree[Any]:
    """`kdtr.reference.tree_build` in one launch, equal to it in every bit.

    NaN and +inf in a table, which the reference refuses, count as -inf.
    """
    arrays = {
        "top_log_probs": top_log_probs,
        "top_token_ids": top_token_ids,
        "root_token": root_token,
    }
    plan = Plan(arrays, out, stream)
    add_tree_build(plan, budget, min_score, pad_token)
    return plan.run(Tree)
