"""Checks an attention call's arguments, and packs them as `problem.cuh` declares them."""

import math
from typing import Any, NamedTuple

import numpy as np

from kdtr.arguments import INT32_MAX, MAX_GPU_BUDGET, integer, mask_words, real
from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import REAL_TYPES, DeviceArray
from kdtr.gpu.runtime.plan import Plan

MAX_POSITIONS = 2**29  # so that sums of positions and windows fit int32

_POINTERS = ("page_table", "prefix_len", "visibility", "num_nodes", "output", "lse")
_SIZES = "batch slots kv_heads group key_size value_size pages page_size max_pages"
PROBLEM = np.dtype(
    [
        *((name, np.int64, 4) for name in ("q", "keys", "values")),  # a pointer and three strides
        *((name, np.uint64) for name in _POINTERS),
        *((name, np.int32) for name in _SIZES.split()),
        ("page_multiplier", np.uint32),
        ("page_shift", np.int32),
        ("window", np.int32),
        ("scale", np.float32),
    ],
    align=True,
)


class Heads(NamedTuple):
    """What chooses a kernel."""

    dtype: str
    key_size: int
    value_size: int
    values_in_keys: bool  # MLA


class Problem(NamedTuple):
    heads: Heads
    batch: int
    kv_heads: int
    rows: int  # for each request and KV head
    positions: int  # that a row of the page table can hold
    row_arrays: dict[str, DeviceArray]  # by name, the arrays whose rows are heads
    caches: tuple[DeviceArray, DeviceArray]  # keys and values
    packed: Any  # the kernels' argument


def mla_problem(plan: Plan, scale: float, v_dim: int) -> Problem:
    dtype = plan.dtype("q", REAL_TYPES)
    q = plan.input("q", dtype, "B N H C", strided=True)
    cache = plan.input("kv_cache", dtype, "pages page_size C", strided=True)
    heads = Heads(dtype, plan.sizes["C"], integer("v_dim", v_dim, 1, plan.sizes["C"]), True)
    plan.sizes["H_kv"] = 1
    return _problem(plan, heads, {"q": q, "kv_cache": cache}, (q, cache, cache), scale, None)


def gqa_problem(plan: Plan, scale: float, window: int | None) -> Problem:
    dtype = plan.dtype("q", REAL_TYPES)
    arrays = {"q": plan.input("q", dtype, "B N H C", strided=True)}
    for name in ("k_cache", "v_cache"):
        arrays[name] = plan.input(name, dtype, "pages page_size H_kv C", strided=True)
    size = integer("the head size C", plan.sizes["C"], 1)
    heads = Heads(dtype, size, size, False)
    return _problem(plan, heads, arrays, tuple(arrays.values()), scale, window)


def _problem(
    plan: Plan,
    heads: Heads,
    row_arrays: dict[str, DeviceArray],
    q_k_v: tuple[DeviceArray, ...],
    scale: float,
    window: int | None,
) -> Problem:
    sizes = plan.sizes
    batch, query_heads, kv_heads = sizes["B"], sizes["H"], sizes["H_kv"]
    slots = integer("the node count N on the GPU", sizes["N"], 1, MAX_GPU_BUDGET + 1)
    if not (query_heads and kv_heads) or query_heads % kv_heads:
        raise InputError(f"H ({query_heads}) must be a positive multiple of H_kv ({kv_heads})")
    integer("the number of rows, B * N * H,", batch * slots * query_heads, 0)
    sizes.update(W=mask_words(slots), v_dim=heads.value_size)
    inputs = (
        plan.input("page_table", "int32", "B max_pages"),
        plan.input("prefix_len", "int32", "B"),
        plan.input("visibility", "uint32", "B N W"),
        plan.input("num_nodes", "int32", "B"),
    )
    page_size = integer("page_size", sizes["page_size"], 1, MAX_POSITIONS)
    positions = integer("max_pages * page_size", sizes["max_pages"] * page_size, 0, MAX_POSITIONS)
    window = 0 if window is None else min(integer("window", window, 1), positions + 1)
    base_2_scale = real("scale", scale) * math.log2(math.e)
    if not abs(base_2_scale) <= float(np.finfo(np.float32).max):
        raise InputError(f"scale must be finite in float32, not {scale}")
    output = plan.output("output", heads.dtype, "B N H v_dim")
    lse = plan.output("lse", "float32", "B N H")

    group = query_heads // kv_heads
    page_shift = INT32_MAX.bit_length() + (page_size - 1).bit_length()
    fields = (
        *map(_pointer_and_strides, q_k_v),
        *(array.pointer for array in (*inputs, output, lse)),
        *(batch, slots, kv_heads, group, heads.key_size, heads.value_size),
        *(min(sizes["pages"], INT32_MAX), page_size, sizes["max_pages"]),
        *(-(-(1 << page_shift) // page_size), page_shift, window, base_2_scale),
    )
    arrays = row_arrays | {"out['output']": output}
    caches = q_k_v[1], q_k_v[2]
    packed = np.array([fields], PROBLEM)
    return Problem(heads, batch, kv_heads, slots * group, positions, arrays, caches, packed)


def _pointer_and_strides(array: DeviceArray) -> tuple[int, ...]:
    """An MLA cache has no head axis, and so no third stride."""
    strides = [stride // array.itemsize for stride in array.strides[:-1]]
    return (array.pointer, *strides, 0)[:4]
