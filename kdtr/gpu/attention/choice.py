"""Chooses the kernel for an attention call."""

import math

from kdtr.gpu.attention.hopper import hopper_tilings
from kdtr.gpu.attention.params import Heads, Params, type_defines
from kdtr.gpu.attention.portable import portable_tilings
from kdtr.gpu.attention.stream_k import RIDGE, Tiling, estimated_time, tiled_launches
from kdtr.gpu.attention.tensor_maps import tensor_maps
from kdtr.gpu.attention.transposed import transposed_tilings
from kdtr.gpu.runtime.arrays import is_aligned, require_alignment
from kdtr.gpu.runtime.device import DeviceProperties, device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch
from kdtr.gpu.runtime.plan import VECTOR_BYTES, Plan

# The sizes of keys and values that tensor cores serve, and whether those are MLA's.
_GQA_RANGE = range(64, 257, 4)
TENSOR_CORE_SIZES = {(key, value, False) for key in _GQA_RANGE for value in _GQA_RANGE} | {
    (512, 512, False),
    (576, 512, True),
    (320, 256, True),
    (288, 256, True),
}
# Misaligned rows of these sizes are refused. Other sizes take the general kernel for them.
NEVER_GENERAL = {(64, 64), (128, 128), (256, 256), (576, 512)}
GENERAL_CHANNELS = 256
SHORT_WINDOW_KEYS = 256
SM_120_SHARED_BYTES = 100 << 10
LEAST_HOPPER_SCALE = 1e-30  # that path needs a scale that is positive, even once flushed


def general_kernel(heads: Heads) -> Kernel:
    return Kernel("attention/general", (*type_defines(heads), ("CHANNELS", GENERAL_CHANNELS)))


def tilings(heads: Heads, target: DeviceProperties, portable: bool) -> list[Tiling]:
    """Those of the best tensor-core path that serves these heads, if any does."""
    sizes = heads.key_size, heads.value_size, heads.values_in_keys
    if heads.dtype == "float32" or sizes not in TENSOR_CORE_SIZES:
        return []
    if heads.cache_bytes == 1 and not heads.has_whole_blocks:
        return []
    if target.capability == 90:
        found = hopper_tilings(heads, target)
        if heads.cache_bytes == 1:  # with a 16-bit cache, the Hopper kernels are quicker
            found = found + transposed_tilings(heads, target, wgmma=True)
        if found and not portable:
            return found
        # A Hopper card stands in for sm_120 in tests and benchmarks, so it takes the same plan.
        target = target._replace(shared_bytes=SM_120_SHARED_BYTES)
    return portable_tilings(heads, target) + transposed_tilings(heads, target, wgmma=False)


def attention_launches(plan: Plan, portable: bool) -> list[Launch]:
    params = Params(plan)
    heads = params.heads
    portable = portable or params.base_2_scale < LEAST_HOPPER_SCALE
    target = device_properties(plan.device)
    found = tilings(heads, target, portable)
    if not found or not _rows_fit_tensor_cores(plan, params):
        rows = plan.sizes["B"] * plan.sizes["N"] * plan.sizes["H"]
        grid = (rows, -(-heads.value_size // GENERAL_CHANNELS))
        return [plan.launch(general_kernel(heads), grid, 32, p=params.struct)]
    if _is_short_window(plan, params):
        found = portable_tilings(heads, target) or found
    tiling = min(found, key=lambda each: estimated_time(plan, params, each))
    maps = tensor_maps(params.keys, params.values, tiling.keys, plan.device, params.rows < RIDGE)
    return tiled_launches(plan, params, tiling, maps=maps)


def _is_short_window(plan: Plan, params: Params) -> bool:
    """So little work ends sooner in the portable path's small tiles, as gpt-oss's window does."""
    has_window = plan.values.get("window") is not None
    return has_window and params.heads.key_size == 64 and params.most_keys <= SHORT_WINDOW_KEYS


def _rows_fit_tensor_cores(plan: Plan, params: Params) -> bool:
    heads = params.heads
    names = [field.name for field in plan.spec.inputs if field.strided] + ["output"]
    if (heads.key_size, heads.value_size) in NEVER_GENERAL:
        for name in names:
            require_alignment(name, plan[name], VECTOR_BYTES)
    split_fits = not heads.values_in_keys or params.q.shape[-1] == heads.value_size
    rows = (plan[name] for name in names)
    return split_fits and all(
        is_aligned(a, math.gcd(a.shape[-1] * a.itemsize, VECTOR_BYTES)) for a in rows
    )
