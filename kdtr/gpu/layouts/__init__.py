"""The functions of `kdtr.layouts`, bit for bit, in one launch each.

They follow the rules of `kdtr.gpu`. Where the host refuses, a count or a prefix length is clamped
to its range, and a node index that is out of range counts as -1.
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan, Result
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


THREADS = 128
CTA_BYTES = THREADS * VECTOR_BYTES  # with one store for each thread
MOST_STORES, CTAS_PER_SM = 8, 2
MOST_ROW_PARTS = 1024
RAGGED = {
    form: Kernel(
        "layouts/ragged", (("BITS", form.bits), ("INDEX", index), ("FILLER", filler)), pdl=True
    )
    for form, index, filler in ((spec.SGLANG_FULL_MASK, "i64", 1), (spec.FLASHINFER_MASK, "int", 0))
}
DENSE = {
    size: Kernel("layouts/dense", (("ENTRY", entry),), pdl=True)
    for size, entry in ((1, "unsigned char"), (2, "u16"), (4, "u32"))
}


def _mask_grid(plan: Plan, batch: int, entry_bits: int) -> tuple[int, int, int]:
    """Few rows are cut into more parts, so that every SM has some."""
    stores = plan.values.get("max_prefix", 0) * entry_bits // 8 // CTA_BYTES
    room = CTAS_PER_SM * device_properties(plan.device).sm_count // max(batch * plan.sizes["N"], 1)
    parts = max(stores // MOST_STORES, min(stores, room)) + 1
    return batch, plan.sizes["N"], min(parts, MOST_ROW_PARTS)


def _ragged(form: spec.Ragged, arguments: Mapping[str, Any]) -> RaggedMask[CupyArray]:
    def launches(plan: Plan) -> list[Launch]:
        batch = max(plan.sizes["B"], 1)  # an empty batch still has an offset
        grid = _mask_grid(plan, batch, 8 // form.bits)
        return [
            plan.launch(RAGGED[form], grid, THREADS, slots=plan.size("N"), batch=plan.size("B"))
        ]

    return run_op(form.spec, spec.from_result(form.spec, "tree", arguments), launches, RaggedMask)


def _dense(plan: Plan, values: NDArray[Any], **given: Any) -> list[Launch]:
    """`values` are those of a hidden entry and a visible one."""
    hidden, seen = values.view(f"u{values.itemsize}")
    kernel, grid = DENSE[values.itemsize], _mask_grid(plan, plan.sizes["B"], 8 * values.itemsize)
    return [plan.launch(kernel, grid, THREADS, slots=grid[1], hidden=hidden, seen=seen, **given)]


def _tree_only(
    form: OpSpec, values: NDArray[Any], arguments: Mapping[str, Any]
) -> TreeMask[CupyArray]:
    unused = "depths", "prefix_len", "max_prefix", "left_padded", "window", "positions"

    def launches(plan: Plan) -> list[Launch]:
        return _dense(plan, values, **dict.fromkeys(unused, 0))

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
        mask, positions = plan.address("attention_mask"), plan.address("position_ids")
        return _dense(plan, bias, left_padded=bool(left_padded), mask=mask, positions=positions)

    return run_op(form, spec.from_result(form, "tree", arguments), launches, TransformersInputs)


PER_NODE = {
    s.name: Kernel(f"layouts/{s.name}")
    for s in (spec.SGLANG_TREE, spec.SGLANG_ACCEPT, spec.TRTLLM_TREE)
}


def _per_node(
    form: OpSpec, source: str, arguments: Mapping[str, Any], result: type[Result]
) -> Result:
    def launches(plan: Plan) -> list[Launch]:
        return [plan.launch(PER_NODE[form.name], (plan.sizes["B"],), THREADS, slots=plan.size("N"))]

    return run_op(form, spec.from_result(form, source, arguments), launches, result)


def sglang_tree(
    tree: Tree[Any], prefix_len: CudaArray, *, out: object = None, stream: object = None
) -> SglangTree[CupyArray]:
    """`kdtr.layouts.sglang_tree` in one launch."""
    return _per_node(spec.SGLANG_TREE, "tree", locals(), SglangTree)


def sglang_accept(
    acceptance: Acceptance[Any],
    *,
    width: int | None = None,
    out: object = None,
    stream: object = None,
) -> SglangAccept[CupyArray]:
    """`kdtr.layouts.sglang_accept` in one launch."""
    return _per_node(spec.SGLANG_ACCEPT, "acceptance", locals(), SglangAccept)


def trtllm_tree(
    tree: Tree[Any], *, out: object = None, stream: object = None
) -> TrtllmTree[CupyArray]:
    """`kdtr.layouts.trtllm_tree` in one launch."""
    return _per_node(spec.TRTLLM_TREE, "tree", locals(), TrtllmTree)
