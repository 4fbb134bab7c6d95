"""An attention call's arguments, as the struct that every attention kernel takes."""

import math
from typing import NamedTuple

import numpy as np

from kdtr.errors import InputError
from kdtr.gpu.runtime.arrays import ArrayView
from kdtr.gpu.runtime.launch import c_struct
from kdtr.gpu.runtime.page_table import PAGE_TABLE, page_table
from kdtr.gpu.runtime.plan import Plan
from kdtr.spec.limits import INT32_MAX, MAX_GPU_POSITIONS
from kdtr.spec.values import integer

LOG2_E = math.log2(math.e)

DIVIDER = np.dtype((np.uint32, 2))  # a multiplier and a shift
PARAMS = c_struct(
    "AttentionParams",
    {
        "q q_rope keys values": (np.int64, 4),  # a pointer and three strides
        "page_table": PAGE_TABLE,
        "prefix_len visibility num_nodes sinks output lse": np.uint64,
        "batch slots kv_heads group q_size key_size value_size": np.int32,
        "pages page_size max_pages": np.int32,
        "page_index node": DIVIDER,
        "window": np.int32,
        "scale cap_scale value_scale": np.float32,
    },
)


class Heads(NamedTuple):
    """What a kernel is compiled for."""

    dtype: str  # of the output, and of q unless that is float8
    cache_dtype: str
    key_size: int
    value_size: int
    values_in_keys: bool  # MLA
    softcap: bool = False
    fp8_query: bool = False

    @property
    def has_whole_blocks(self) -> bool:
        """Of 16 channels, as `transposed.cu` and every float8 kernel need."""
        return self.key_size % 16 == self.value_size % 16 == 0

    @property
    def cache_bytes(self) -> int:
        """Of one cached value, where tensor cores serve."""
        return 2 if self.cache_dtype == self.dtype else 1


def type_defines(heads: Heads) -> tuple[tuple[str, int | str], ...]:
    return (
        ("ELEMENT", heads.dtype),
        ("QUERY_ELEMENT", "float8_e4m3fn" if heads.fp8_query else heads.dtype),
        ("CACHE_ELEMENT", heads.cache_dtype),
        ("SOFTCAP", int(heads.softcap)),
    )


class Params:
    def __init__(self, plan: Plan) -> None:
        sizes, is_mla = plan.sizes, "kv_cache" in plan.values
        self.keys: ArrayView = plan["kv_cache" if is_mla else "k_cache"]
        self.values: ArrayView = plan["kv_cache" if is_mla else "v_cache"]
        self.q, self.q_rope = _query_parts(plan, sizes["v_dim" if is_mla else "C"])
        cap = plan["softcap"]
        self.heads = Heads(
            plan["output"].dtype,
            self.keys.dtype,
            sizes["C"],
            sizes["v_dim"],
            is_mla,
            softcap=cap is not None,
            fp8_query=self.q.itemsize == 1,
        )
        batch, slots, kv_heads, page_size = (sizes[n] for n in ("B", "N", "H_kv", "page_size"))
        group = sizes["H"] // kv_heads
        self.rows = slots * group  # query rows of one request and KV head
        integer("the number of rows, B * N * H,", batch * kv_heads * self.rows, 0)
        positions = integer(
            "max_pages * page_size", sizes["max_pages"] * page_size, 0, MAX_GPU_POSITIONS
        )
        window = min(plan.values.get("window") or 0, positions + 1)
        self.most_keys = min(window - 1 + slots, positions) if window else positions  # of a request

        factors = [name for name in ("scale", "q_scale", "k_scale") if plan[name] is not None]
        label, scale = " * ".join(factors), math.prod(plan[name] for name in factors)
        self.base_2_scale = _finite("softcap" if cap else label, cap or scale, LOG2_E)
        cap_scale = _finite(f"{label} / softcap", scale / cap) if cap else 0

        arrays = {"q": self.q, "q_rope": self.q_rope, "keys": self.keys, "values": self.values}
        self.struct = plan.struct(
            PARAMS,
            **{name: _pointer_and_strides(array) for name, array in arrays.items()},
            page_table=page_table(plan),
            batch=batch,
            slots=slots,
            kv_heads=kv_heads,
            group=group,
            q_size=self.q.shape[-1],
            key_size=sizes["C"],
            value_size=sizes["v_dim"],
            pages=min(sizes["pages"], INT32_MAX),
            page_index=divider(page_size),
            node=divider(group),
            window=window,
            scale=self.base_2_scale,
            cap_scale=cap_scale,
            value_scale=plan["v_scale"] or 1,
        )


def _query_parts(plan: Plan, split: int) -> tuple[ArrayView, ArrayView]:
    """`q` and `q_rope`, or else views of `q` before and after channel `split`."""
    q: ArrayView = plan["q"]
    if (q_rope := plan.values.get("q_rope")) is not None:
        return q, q_rope
    *rows, channels = q.shape
    rest = q._replace(pointer=q.pointer + split * q.itemsize, shape=(*rows, channels - split))
    return q._replace(shape=(*rows, split)), rest


def divider(divisor: int) -> tuple[int, int]:
    shift = INT32_MAX.bit_length() + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


def _finite(label: str, value: float, factor: float = 1) -> float:
    if abs(value * factor) > float(np.finfo(np.float32).max):
        raise InputError(f"{label} must be finite in float32, not {value}")
    return value * factor


def _pointer_and_strides(array: ArrayView) -> tuple[int, ...]:
    """An MLA cache has no head axis, and so no third stride."""
    strides = [stride // array.itemsize for stride in array.strides[:-1]]
    return (array.pointer, *strides, 0)[:4]
