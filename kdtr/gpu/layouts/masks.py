"""Launchers of `ragged.cu` and `dense.cu`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.arguments import integer
from kdtr.gpu.layouts.trees import THREADS, tree_arguments
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.layouts.formats import (
    BOOLEANS,
    FLASHINFER,
    SGLANG,
    VLLM_BIAS,
    Ragged,
    fields,
    transformers_bias,
)
from kdtr.layouts.results import RaggedMask, TransformersInputs, TreeMask
from kdtr.results import Tree

RAGGED = {
    form: Kernel("layouts/ragged", (("BITS", form.bits), ("INDEX", index), ("FILLER", form.filler)))
    for form, index in ((SGLANG, "i64"), (FLASHINFER, "int"))
}
DENSE = {
    size: Kernel("layouts/dense", (("ENTRY", entry),))
    for size, entry in ((1, "bool"), (2, "u16"), (4, "u32"))
}
KERNELS = (*RAGGED.values(), *DENSE.values())


def _ragged(
    form: Ragged, tree: Tree[Any], prefix_len: Any, max_prefix: int, out: object, stream: object
) -> RaggedMask[Any]:
    arrays = fields("tree", tree, "visibility", "num_nodes") | {"prefix_len": prefix_len}
    plan = Plan(arrays, out, stream)
    inputs = (*tree_arguments(plan, "visibility"), pointer(plan.input("prefix_len", "int32", "B")))
    max_prefix = integer("max_prefix", max_prefix, 0)
    batch, slots = plan.sizes["B"], plan.sizes["N"]
    plan.sizes.update({"bytes": form.capacity(batch, slots, max_prefix), "B+1": batch + 1})
    arguments = (
        *inputs,
        np.int32(max_prefix),
        np.int32(batch),
        pointer(plan.output("mask", form.dtype, "bytes")),
        pointer(plan.output("indptr", form.index_dtype, "B+1")),
    )
    grid = (max(batch, 1), slots)  # an empty batch still has an offset to write
    plan.launches.append(Launch(RAGGED[form], grid, THREADS, arguments))
    return plan.run(RaggedMask)


def _add_dense(
    plan: Plan, values: NDArray[Any], inputs: tuple[Any, ...], outputs: tuple[Any, ...]
) -> None:
    """`values` are those of a hidden entry and a visible one."""
    bits = values.view(f"u{values.itemsize}").astype(np.uint32)
    arguments = (*inputs, *bits, *map(pointer, outputs))
    grid = (plan.sizes["B"], plan.sizes["N"])
    plan.launches.append(Launch(DENSE[values.itemsize], grid, THREADS, arguments))


def _tree_only(
    values: NDArray[Any], axes: str, tree: Tree[Any], out: object, stream: object
) -> TreeMask[Any]:
    plan = Plan(fields("tree", tree, "visibility", "num_nodes"), out, stream)
    no_prefix = (pointer(None), pointer(None), np.int32(0), np.int32(0))
    inputs = (*tree_arguments(plan, "visibility"), *no_prefix)
    plan.sizes["B*N*N"] = plan.sizes["B"] * plan.sizes["N"] ** 2
    _add_dense(plan, values, inputs, (plan.output("mask", values.dtype.name, axes), None))
    return plan.run(TreeMask)


def sglang_full_mask(
    tree: Tree[Any], prefix_len: Any, max_prefix: int, *, out: object = None, stream: object = None
) -> RaggedMask[Any]:
    """`kdtr.layouts.sglang_full_mask` in one launch."""
    return _ragged(SGLANG, tree, prefix_len, max_prefix, out, stream)


def flashinfer_mask(
    tree: Tree[Any], prefix_len: Any, max_prefix: int, *, out: object = None, stream: object = None
) -> RaggedMask[Any]:
    """`kdtr.layouts.flashinfer_mask` in one launch."""
    return _ragged(FLASHINFER, tree, prefix_len, max_prefix, out, stream)


def sglang_tree_mask(
    tree: Tree[Any], *, out: object = None, stream: object = None
) -> TreeMask[Any]:
    """`kdtr.layouts.sglang_tree_mask` in one launch."""
    return _tree_only(BOOLEANS, "B*N*N", tree, out, stream)


def vllm_bias(tree: Tree[Any], *, out: object = None, stream: object = None) -> TreeMask[Any]:
    """`kdtr.layouts.vllm_bias` in one launch."""
    return _tree_only(VLLM_BIAS, "B N N", tree, out, stream)


def transformers_inputs(
    tree: Tree[Any],
    prefix_len: Any,
    max_prefix: int,
    *,
    dtype: object = "float32",
    left_padded: bool = False,
    out: object = None,
    stream: object = None,
) -> TransformersInputs[Any]:
    """`kdtr.layouts.transformers_inputs` in one launch."""
    arrays = fields("tree", tree, "visibility", "depths", "num_nodes") | {"prefix_len": prefix_len}
    plan = Plan(arrays, out, stream)
    max_prefix = integer("max_prefix", max_prefix, 0)
    bias = transformers_bias(dtype)
    inputs = (
        *tree_arguments(plan, "visibility", "depths"),
        pointer(plan.input("prefix_len", "int32", "B")),
        np.int32(max_prefix),
        np.int32(bool(left_padded)),
    )
    plan.sizes.update(heads=1, keys=max_prefix + plan.sizes["N"])
    outputs = (
        plan.output("attention_mask", bias.dtype.name, "B heads N keys"),
        plan.output("position_ids", "int64", "B N"),
    )
    _add_dense(plan, bias, inputs, outputs)
    return plan.run(TransformersInputs)
