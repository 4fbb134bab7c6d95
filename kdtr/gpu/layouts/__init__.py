"""The functions of `kdtr.layouts`, bit for bit, in one launch each.

They follow the rules of `kdtr.gpu`. Where the host refuses, a count or a prefix length is clamped
to its range, and a node index that is out of range counts as -1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import Plan, Result
from kdtr.gpu.runtime.repeat import run_op
from kdtr.layouts.results import (
    RaggedMask,
    SglangAccept,
    SglangTree,
    TransformersInputs,
    TreeMask,
    TrtllmTree,
)
from kdtr.results import Acceptance, Tree
from kdtr.spec import OpSpec
from kdtr.spec import layouts as spec

__all__ = [
    "flashinfer_mask",
    "sglang_accept",
    "sglang_full_mask",
    "sglang_tree",
    "sglang_tree_mask",
    "transformers_inputs",
    "trtllm_tree",
    "vllm_bias",
]


THREADS = 256
RAGGED = {
    form: Kernel("layouts/ragged", (("BITS", form.bits), ("INDEX", index), ("FILLER", filler)))
    for form, index, filler in ((spec.SGLANG_FULL_MASK, "i64", 1), (spec.FLASHINFER_MASK, "int", 0))
}
DENSE = {
    size: Kernel("layouts/dense", (("ENTRY", entry),))
    for size, entry in ((1, "bool"), (2, "u16"), (4, "u32"))
}


def _window(plan: Plan) -> np.int32:
    return np.int32(plan["window"] or 0)


def _ragged(form: spec.Ragged, arguments: Mapping[str, Any]) -> RaggedMask[CupyArray]:
    def launches(plan: Plan) -> list[Launch]:
        inputs = plan.parameters("num_nodes N visibility prefix_len max_prefix B")
        parameters = (*inputs, _window(plan), *plan.parameters("mask indptr"))
        grid = (max(plan.sizes["B"], 1), plan.sizes["N"])  # an empty batch still has an offset
        return [Launch(RAGGED[form], grid, THREADS, parameters)]

    return run_op(form.spec, spec.from_result(form.spec, "tree", arguments), launches, RaggedMask)


def _dense(plan: Plan, values: NDArray[Any], prefix: tuple[Any, ...], *outputs: Any) -> Launch:
    """`values` are those of a hidden entry and a visible one."""
    bits = values.view(f"u{values.itemsize}").astype(np.uint32)
    parameters = (*plan.parameters("num_nodes N visibility"), *prefix, *bits, *outputs)
    return Launch(DENSE[values.itemsize], (plan.sizes["B"], plan.sizes["N"]), THREADS, parameters)


def _tree_only(
    form: OpSpec, values: NDArray[Any], arguments: Mapping[str, Any]
) -> TreeMask[CupyArray]:
    def launches(plan: Plan) -> list[Launch]:
        null, zero = np.uint64(0), np.int32(0)
        return [
            _dense(plan, values, (null, null, zero, zero, zero), *plan.parameters("mask"), null)
        ]

    return run_op(form, spec.from_result(form, "tree", arguments), launches, TreeMask)


def sglang_full_mask(
    tree: Tree[Any],
    prefix_len: CudaArray,
    max_prefix: int,
    *,
    window: int | None = None,
    out: object = None,
    stream: object = None,
) -> RaggedMask[CupyArray]:
    """`kdtr.layouts.sglang_full_mask` in one launch."""
    return _ragged(spec.SGLANG_FULL_MASK, locals())


def flashinfer_mask(
    tree: Tree[Any],
    prefix_len: CudaArray,
    max_prefix: int,
    *,
    window: int | None = None,
    out: object = None,
    stream: object = None,
) -> RaggedMask[CupyArray]:
    """`kdtr.layouts.flashinfer_mask` in one launch."""
    return _ragged(spec.FLASHINFER_MASK, locals())


def sglang_tree_mask(
    tree: Tree[Any], *, out: object = None, stream: object = None
) -> TreeMask[CupyArray]:
    """`kdtr.layouts.sglang_tree_mask` in one launch."""
    return _tree_only(spec.SGLANG_TREE_MASK, spec.BOOLEANS, locals())


def vllm_bias(tree: Tree[Any], *, out: object = None, stream: object = None) -> TreeMask[CupyArray]:
    """`kdtr.layouts.vllm_bias` in one launch."""
    return _tree_only(spec.VLLM_BIAS, spec.INFINITE_BIAS, locals())


def transformers_inputs(
    tree: Tree[Any],
    prefix_len: CudaArray,
    max_prefix: int,
    *,
    dtype: object = "float32",
    left_padded: bool = False,
    window: int | None = None,
    out: object = None,
    stream: object = None,
) -> TransformersInputs[CupyArray]:
    """`kdtr.layouts.transformers_inputs` in one launch."""
    arguments = dict(locals())
    form, bias = spec.transformers_form(arguments.pop("dtype"))

    def launches(plan: Plan) -> list[Launch]:
        options = np.int32(bool(left_padded)), _window(plan)
        prefix = (*plan.parameters("depths prefix_len max_prefix"), *options)
        return [_dense(plan, bias, prefix, *plan.parameters("attention_mask position_ids"))]

    return run_op(form, spec.from_result(form, "tree", arguments), launches, TransformersInputs)


PER_NODE = {
    s.name: Kernel(f"layouts/{s.name}")
    for s in (spec.SGLANG_TREE, spec.SGLANG_ACCEPT, spec.TRTLLM_TREE)
}


def _per_node(
    form: OpSpec, source: str, arguments: Mapping[str, Any], inputs: str, result: type[Result]
) -> Result:
    def launches(plan: Plan) -> list[Launch]:
        parameters = plan.parameters(" ".join([inputs, *plan.outputs]))
        return [Launch(PER_NODE[form.name], (plan.sizes["B"],), THREADS, parameters)]

    return run_op(form, spec.from_result(form, source, arguments), launches, result)


def sglang_tree(
    tree: Tree[Any], prefix_len: CudaArray, *, out: object = None, stream: object = None
) -> SglangTree[CupyArray]:
    """`kdtr.layouts.sglang_tree` in one launch."""
    inputs = "num_nodes N tokens depths next_token next_sibling prefix_len"
    return _per_node(spec.SGLANG_TREE, "tree", locals(), inputs, SglangTree)


def sglang_accept(
    acceptance: Acceptance[Any],
    *,
    width: int | None = None,
    out: object = None,
    stream: object = None,
) -> SglangAccept[CupyArray]:
    """`kdtr.layouts.sglang_accept` in one launch."""
    inputs = "accepted_path proposed commit_len N width"
    return _per_node(spec.SGLANG_ACCEPT, "acceptance", locals(), inputs, SglangAccept)


def trtllm_tree(
    tree: Tree[Any], *, out: object = None, stream: object = None
) -> TrtllmTree[CupyArray]:
    """`kdtr.layouts.trtllm_tree` in one launch."""
    return _per_node(
        spec.TRTLLM_TREE, "tree", locals(), "num_nodes N visibility depths", TrtllmTree
    )
