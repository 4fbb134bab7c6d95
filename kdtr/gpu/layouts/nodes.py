"""Launchers of the layouts with a fixed number of entries for each node."""

from collections.abc import Mapping
from typing import Any

from kdtr.gpu.layouts.masks import THREADS
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan, Result
from kdtr.layouts.results import SglangAccept, SglangTree, TrtllmTree
from kdtr.results import Acceptance, Tree
from kdtr.spec import OpSpec
from kdtr.spec.layouts import SGLANG_ACCEPT, SGLANG_TREE, TRTLLM_TREE, from_result

KERNELS = {s.name: Kernel(f"layouts/{s.name}") for s in (SGLANG_TREE, SGLANG_ACCEPT, TRTLLM_TREE)}


def _run(
    spec: OpSpec, source: str, arguments: Mapping[str, Any], inputs: str, result: type[Result]
) -> Result:
    plan = Plan(spec, from_result(spec, source, arguments))
    parameters = plan.parameters(" ".join([inputs, *plan.outputs]))
    return plan.run([Launch(KERNELS[spec.name], (plan.sizes["B"],), THREADS, parameters)], result)


def sglang_tree(
    tree: Tree[Any], prefix_len: CudaArray, *, out: object = None, stream: object = None
) -> SglangTree[CupyArray]:
    """`kdtr.layouts.sglang_tree` in one launch."""
    inputs = "num_nodes N tokens depths next_token next_sibling prefix_len"
    return _run(SGLANG_TREE, "tree", locals(), inputs, SglangTree)


def sglang_accept(
    acceptance: Acceptance[Any],
    *,
    width: int | None = None,
    out: object = None,
    stream: object = None,
) -> SglangAccept[CupyArray]:
    """`kdtr.layouts.sglang_accept` in one launch."""
    inputs = "accepted_path proposed commit_len N width"
    return _run(SGLANG_ACCEPT, "acceptance", locals(), inputs, SglangAccept)


def trtllm_tree(
    tree: Tree[Any], *, out: object = None, stream: object = None
) -> TrtllmTree[CupyArray]:
    """`kdtr.layouts.trtllm_tree` in one launch."""
    return _run(TRTLLM_TREE, "tree", locals(), "num_nodes N visibility depths", TrtllmTree)
