"""Tree-verify attention over a paged cache: the public calls, and the choice of a kernel."""

import os

from kdtr.gpu.attention.params import Heads, Params
from kdtr.gpu.attention.stream_k import Tiling, tiled_launches, workspace_size
from kdtr.gpu.attention.tiles import cache_maps, hopper_tiling, portable_tiling
from kdtr.gpu.runtime.arrays import CudaArray, CupyArray, require_alignment
from kdtr.gpu.runtime.device import DeviceProperties, device_properties, load_cupy
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan
from kdtr.results import Attention
from kdtr.spec.attention import VERIFY_ATTN_GQA, VERIFY_ATTN_MLA
from kdtr.spec.values import integer

TENSOR_CORE_HEADS = [
    Heads(dtype, *sizes)
    for dtype in ("bfloat16", "float16")
    for sizes in ((576, 512, True), (64, 64, False), (128, 128, False), (256, 256, False))
]
GENERAL_CHANNELS = 256
LEAST_HOPPER_SCALE = 1e-30  # that path needs a scale that is positive, even once flushed
FORCE_PORTABLE = "KDTR_PORTABLE"


def general_kernel(dtype: str, cache_dtype: str) -> Kernel:
    types = ("ELEMENT", dtype), ("CACHE_ELEMENT", cache_dtype)
    return Kernel("attention/general", (*types, ("CHANNELS", GENERAL_CHANNELS)))


def tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    both = hopper_tiling(heads, target), portable_tiling(heads, target)
    return [tiling for tiling in both if tiling]


def _launches(plan: Plan, portable: bool) -> list[Launch]:
    params = Params(plan)
    heads = params.heads
    has_options = any(plan[name] is not None for name in ("softcap", "sinks", "k_scale", "v_scale"))
    if has_options or heads not in TENSOR_CORE_HEADS:
        rows = plan.sizes["B"] * plan.sizes["N"] * plan.sizes["H"]
        grid = (rows, -(-heads.value_size // GENERAL_CHANNELS))
        return [Launch(general_kernel(heads.dtype, params.cache_dtype), grid, 32, (params.struct,))]
    for name in ("q", *params.cache_names):
        require_alignment(name, plan[name], VECTOR_BYTES)
    require_alignment("out['output']", plan["output"], VECTOR_BYTES)
    portable = portable or os.environ.get(FORCE_PORTABLE) == "1"
    portable = portable or params.base_2_scale < LEAST_HOPPER_SCALE
    target = device_properties(plan.device)
    if not portable and (tiling := hopper_tiling(heads, target)):
        return tiled_launches(plan, params, tiling, cache_maps(plan, params))
    return tiled_launches(plan, params, portable_tiling(heads, target))


def attention_workspace_size(v_dim: int, device: int | None = None) -> int:
    """The bytes of `workspace=` that serve any attention call whose output heads have this size.

    It depends on the GPU (by default CuPy's current one), not on batch, heads, tree or prefix.
    """
    v_dim = integer("v_dim", v_dim, 1)
    cuda = load_cupy().cuda
    if device is not None:
        device = integer("device", device, 0, cuda.runtime.getDeviceCount() - 1)
    target = device_properties(cuda.Device(device).id)
    served = [heads for heads in TENSOR_CORE_HEADS if heads.value_size == v_dim]
    sizes = (workspace_size(each, tiling) for each in served for tiling in tilings(each, target))
    return max(sizes, default=0)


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
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
    portable: bool = False,
) -> Attention[CupyArray]:
    """`kdtr.reference.verify_attn_mla`, on tensor cores for 16-bit types with C 576, v_dim 512.

    Args:
        q: [B, N, H, C] bfloat16, float16 or float32.
        kv_cache: [pages, page_size, C] in the type of `q`, or float8 e4m3fn or e5m2.
            All heads share it.
        page_table: [B, max_pages] int32.
        prefix_len: [B] int32; node i's keys lie at position prefix_len + i.
        visibility: [B, N, W] uint32, the nodes that each node sees, 32 to a word.
        num_nodes: [B] int32.
        scale: multiplies the scores.
        v_dim: a cached row is the key, and its first `v_dim` elements are the value.
        softcap: a scaled score z becomes softcap * tanh(z / softcap).
        sinks: [H] float32, one more logit for each head: unscaled, uncapped and with no value.
        k_scale, v_scale: multiply the keys and the values. With them a cache may be float8.

    Returns:
        output: [B, N, H, v_dim] in the type of `q`.
        lse: [B, N, H] float32.
    """
    plan = Plan(VERIFY_ATTN_MLA, locals())
    return plan.run(_launches(plan, portable), Attention)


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
    out: object = None,
    stream: object = None,
    workspace: CudaArray | None = None,
    portable: bool = False,
) -> Attention[CupyArray]:
    """`kdtr.reference.verify_attn_gqa`, on tensor cores for 16-bit types with C 64, 128 or 256.

    Args:
        q: [B, N, H, C] bfloat16, float16 or float32.
        k_cache: [pages, page_size, H_kv, C] in the type of `q`, or float8 e4m3fn or e5m2.
        v_cache: [pages, page_size, H_kv, v_dim] in the type of `k_cache`.
        page_table: [B, max_pages] int32.
        prefix_len: [B] int32; node i's keys lie at position prefix_len + i.
        visibility: [B, N, W] uint32, the nodes that each node sees, 32 to a word.
        num_nodes: [B] int32.
        scale: multiplies the scores.
        window: a node at position p sees only positions above p - window.
        v_dim: the values' size, by default C.
        softcap: a scaled score z becomes softcap * tanh(z / softcap).
        sinks: [H] float32, one more logit for each head: unscaled, uncapped and with no value.
        k_scale, v_scale: multiply the keys and the values. With them a cache may be float8.

    Returns:
        output: [B, N, H, v_dim] in the type of `q`.
        lse: [B, N, H] float32.
    """
    plan = Plan(VERIFY_ATTN_GQA, locals())
    return plan.run(_launches(plan, portable), Attention)
