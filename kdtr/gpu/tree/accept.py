"""Launcher of `tree_accept.cu`."""

from typing import Any

import numpy as np

from kdtr.arguments import MAX_GPU_BUDGET, integer
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.results import Acceptance

KERNEL = Kernel("tree/accept", (("MAX_NODES", MAX_GPU_BUDGET + 1),))
MAX_THREADS = 1024


def add_tree_accept(plan: Plan) -> None:
    inputs = (
        plan.input("tokens", "int32", "B N"),
        plan.input("next_token", "int32", "B N"),
        plan.input("next_sibling", "int32", "B N"),
        plan.input("num_nodes", "int32", "B"),
        plan.input("target_predict", "int32", "B N"),
        plan.optional("stop_tokens", "int32", "S"),
        plan.optional("max_commit", "int32", "B"),
    )
    slots = integer("the node count N on the GPU", plan.sizes["N"], 1, MAX_GPU_BUDGET + 1)
    outputs = (
        plan.output("accepted_path", "int32", "B N"),
        plan.output("accept_len", "int32", "B"),
        plan.output("proposed", "int32", "B N"),
        plan.output("commit_len", "int32", "B"),
    )
    scalars = (np.int32(slots), np.int32(plan.sizes.get("S", 0)))
    arguments = (*map(pointer, inputs), *scalars, *map(pointer, outputs))
    plan.launches.append(Launch(KERNEL, (plan.sizes["B"],), min(slots, MAX_THREADS), arguments))


def tree_accept(
    tokens: Any,
    next_token: Any,
    next_sibling: Any,
    num_nodes: Any,
    target_predict: Any,
    *,
    stop_tokens: Any = None,
    max_commit: Any = None,
    out: object = None,
    stream: object = None,
) -> Acceptance[Any]:
    """`kdtr.reference.tree_accept` in one launch.

    Where the reference refuses, the kernel stays in bounds: an out-of-range link counts as -1, a
    cyclic walk ends after `num_nodes` nodes, and counts are clamped to their ranges.
    """
    arrays = {
        "tokens": tokens,
        "next_token": next_token,
        "next_sibling": next_sibling,
        "num_nodes": num_nodes,
        "target_predict": target_predict,
        "stop_tokens": stop_tokens,
        "max_commit": max_commit,
    }
    plan = Plan(arrays, out, stream)
    add_tree_accept(plan)
    return plan.run(Acceptance)
