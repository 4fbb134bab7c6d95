"""An attention call's arguments, as the struct that every attention kernel takes."""

import math
from typing import Any, NamedTuple

import numpy as np

from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import ArrayView
from kdtr.gpu.runtime.launch import c_struct
from kdtr.gpu.runtime.plan import Plan
from kdtr.spec.limits import INT32_MAX, MAX_GPU_POSITIONS
from kdtr.spec.values import integer

_POINTERS = "page_table prefix_len visibility num_nodes sinks output lse"
PARAMS = c_struct(
    "AttentionParams",
    {
        "q": np.uint64,
        "q_request_stride q_node_stride q_head_stride": np.int64,
        "keys values": (np.int64, 4),  # a pointer and three strides
        _POINTERS: np.uint64,
        "batch slots kv_heads group key_size value_size pages page_size max_pages": np.int32,
        "page_multiplier": np.uint32,
        "page_shift window": np.int32,
        "scale softcap value_scale": np.float32,
    },
)


class Heads(NamedTuple):
    """What chooses a kernel."""

    dtype: str
    key_size: int
    value_size: int
    values_in_keys: bool  # MLA


class Params:
    def __init__(self, plan: Plan) -> None:
        sizes, is_mla = plan.sizes, "kv_cache" in plan.values
        self.heads = Heads(plan["q"].dtype, sizes["C"], sizes["v_dim"], is_mla)
        self.cache_names = ("kv_cache", "kv_cache") if is_mla else ("k_cache", "v_cache")
        self.cache_dtype = plan[self.cache_names[0]].dtype
        batch, slots, kv_heads, page_size = (sizes[n] for n in ("B", "N", "H_kv", "page_size"))
        group = sizes["H"] // kv_heads
        self.rows = slots * group  # query rows of one request and KV head
        integer("the number of rows, B * N * H,", batch * kv_heads * self.rows, 0)
        self.positions = sizes["max_pages"] * page_size
        integer("max_pages * page_size", self.positions, 0, MAX_GPU_POSITIONS)
        label = "scale" if plan["k_scale"] is None else "scale * k_scale"
        self.base_2_scale = _base_2(label, plan["scale"] * (plan["k_scale"] or 1))

        window = min(plan.values.get("window") or 0, self.positions + 1)
        # The kernels divide by the page size with a multiplication and a shift.
        page_shift = INT32_MAX.bit_length() + (page_size - 1).bit_length()
        members = (
            *_pointer_and_strides(plan["q"]),
            *(_pointer_and_strides(plan[name]) for name in self.cache_names),
            *plan.parameters(_POINTERS),
            *(batch, slots, kv_heads, group, sizes["C"], sizes["v_dim"]),
            *(min(sizes["pages"], INT32_MAX), page_size, sizes["max_pages"]),
            *(-(-(1 << page_shift) // page_size), page_shift, window, self.base_2_scale),
            *(_base_2("softcap", plan["softcap"] or 0), plan["v_scale"] or 1),
        )
        self.struct: Any = np.array([members], PARAMS)


def _base_2(label: str, value: float) -> float:
    if abs(scaled := value * math.log2(math.e)) > float(np.finfo(np.float32).max):
        raise InputError(f"{label} must be finite in float32, not {value}")
    return scaled


def _pointer_and_strides(array: ArrayView) -> tuple[int, ...]:
    """An MLA cache has no head axis, and so no third stride."""
    strides = [stride // array.itemsize for stride in array.strides[:-1]]
    return (array.pointer, *strides, 0)[:4]
