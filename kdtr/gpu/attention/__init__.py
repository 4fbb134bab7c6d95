"""Tree-verify attention over a paged cache."""

import os
from functools import partial
from typing import Any

from kdtr.gpu.attention.choice import TENSOR_CORE_SIZES, attention_launches, tilings
from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import workspace_size
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray
from kdtr.gpu.runtime.device import device_properties, load_cupy
from kdtr.gpu.runtime.repeat import run_op
from kdtr.results import Attention
from kdtr.spec import OpSpec
from kdtr.spec.attention import VERIFY_ATTN_GQA, VERIFY_ATTN_MLA
from kdtr.spec.docs import documented
from kdtr.spec.values import integer

FORCE_PORTABLE = "KDTR_PORTABLE"


def attention_workspace_size(v_dim: int, device: int | None = None) -> int:
    """The bytes of `workspace=` that serve any attention call whose output heads have this size.

    It depends on the GPU (by default CuPy's current one), not on batch, heads, tree or prefix.
    """
    v_dim = integer("v_dim", v_dim, 1)
    cuda = load_cupy().cuda
    if device is not None:
        device = integer("device", device, 0, cuda.runtime.getDeviceCount() - 1)
    target = device_properties(cuda.Device(device).id)
    types = ("bfloat16", False), ("float8_e4m3fn", False), ("float8_e4m3fn", True)
    served = [
        Heads("bfloat16", cache, key_size, v_dim, is_mla, fp8_query=fp8_query)
        for cache, fp8_query in types
        for key_size, value_size, is_mla in TENSOR_CORE_SIZES
        if value_size == v_dim
    ]
    sizes = (
        workspace_size(heads, tiling)
        for heads in served
        for portable in (False, True)
        for tiling in tilings(heads, target, portable)
    )
    return max(sizes, default=0)


def _attend(spec: OpSpec, arguments: dict[str, Any]) -> Attention[CupyArray]:
    portable = arguments["portable"] or os.environ.get(FORCE_PORTABLE) == "1"
    launches = partial(attention_launches, portable=portable)
    return run_op(spec, arguments | {"portable": portable}, launches, Attention)


@documented(VERIFY_ATTN_MLA)
def verify_attn_mla(
    q: CudaArray,
    kv_cache: CudaArray,
    page_table: CudaArray,
    prefix_len: CudaArray,
    visibility: CudaArray,
    num_nodes: CudaArray,
    scale: float,
    v_dim: int,
    *,
    softcap: float | None = None,
    sinks: CudaArray | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    q_rope: CudaArray | None = None,
    request_rows: CudaArray | None = None,
    q_scale: float | None = None,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
    portable: bool = False,
) -> Attention[CupyArray]:
    """`kdtr.reference.verify_attn_mla`, on tensor cores for 16-bit or fp8 types and usual sizes."""
    return _attend(VERIFY_ATTN_MLA, locals())


@documented(VERIFY_ATTN_GQA)
def verify_attn_gqa(
    q: CudaArray,
    k_cache: CudaArray,
    v_cache: CudaArray,
    page_table: CudaArray,
    prefix_len: CudaArray,
    visibility: CudaArray,
    num_nodes: CudaArray,
    scale: float,
    *,
    window: int | None = None,
    v_dim: int | None = None,
    softcap: float | None = None,
    sinks: CudaArray | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    request_rows: CudaArray | None = None,
    q_scale: float | None = None,
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
    portable: bool = False,
) -> Attention[CupyArray]:
    """`kdtr.reference.verify_attn_gqa`, on tensor cores for 16-bit or fp8 types and usual sizes."""
    return _attend(VERIFY_ATTN_GQA, locals())
