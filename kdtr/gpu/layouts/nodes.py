"""Launchers of the layouts with a fixed number of entries for each node."""

from typing import Any

import numpy as np

from kdtr.gpu.layouts.trees import THREADS, tree_arguments
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.layouts.formats import accept_width, fields
from kdtr.layouts.results import SglangAccept, SglangTree, TrtllmTree
from kdtr.results import Acceptance, Tree

SGLANG_TREE = Kernel("layouts/sglang_tree")
SGLANG_ACCEPT = Kernel("layouts/sglang_accept")
TRTLLM_TREE = Kernel("layouts/trtllm_tree")
KERNELS = (SGLANG_TREE, SGLANG_ACCEPT, TRTLLM_TREE)


def sglang_tree(
    tree: Tree[Any], prefix_len: Any, *, out: object = None, stream: object = None
) -> SglangTree[Any]:
    """`kdtr.layouts.sglang_tree` in one launch."""
    names = ("tokens", "depths", "next_token", "next_sibling")
    plan = Plan(fields("tree", tree, *names, "num_nodes") | {"prefix_len": prefix_len}, out, stream)
    inputs = (*tree_arguments(plan, *names), pointer(plan.input("prefix_len", "int32", "B")))
    plan.sizes["B*N"] = plan.sizes["B"] * plan.sizes["N"]
    outputs = (
        plan.output("draft_token", "int64", "B*N"),
        plan.output("positions", "int64", "B*N"),
        plan.output("retrive_index", "int64", "B N"),
        plan.output("retrive_next_token", "int64", "B N"),
        plan.output("retrive_next_sibling", "int64", "B N"),
    )
    arguments = (*inputs, *map(pointer, outputs))
    plan.launches.append(Launch(SGLANG_TREE, (plan.sizes["B"],), THREADS, arguments))
    return plan.run(SglangTree)


def sglang_accept(
    acceptance: Acceptance[Any],
    *,
    width: int | None = None,
    out: object = None,
    stream: object = None,
) -> SglangAccept[Any]:
    """`kdtr.layouts.sglang_accept` in one launch."""
    axes = {"accepted_path": "B N", "proposed": "B N", "commit_len": "B"}
    plan = Plan(fields("acceptance", acceptance, *axes), out, stream)
    inputs = [plan.input(name, "int32", axes[name]) for name in axes]
    batch, slots = inputs[0].shape
    width = accept_width(width, batch, slots)
    plan.sizes.update({"B*N": batch * slots, "width": width})
    outputs = (
        plan.output("predicts", "int32", "B*N"),
        plan.output("accept_index", "int32", "B width"),
        plan.output("accept_token_num", "int32", "B"),
    )
    arguments = (*map(pointer, inputs), np.int32(slots), np.int32(width), *map(pointer, outputs))
    plan.launches.append(Launch(SGLANG_ACCEPT, (batch,), THREADS, arguments))
    return plan.run(SglangAccept)


def trtllm_tree(tree: Tree[Any], *, out: object = None, stream: object = None) -> TrtllmTree[Any]:
    """`kdtr.layouts.trtllm_tree` in one launch."""
    plan = Plan(fields("tree", tree, "visibility", "depths", "num_nodes"), out, stream)
    arguments = (
        *tree_arguments(plan, "visibility", "depths"),
        pointer(plan.output("packed_mask", "int32", "B N W")),
        pointer(plan.output("position_offsets", "int32", "B N")),
    )
    plan.launches.append(Launch(TRTLLM_TREE, (plan.sizes["B"],), THREADS, arguments))
    return plan.run(TrtllmTree)
