"""The tile sizes of the tensor-core kernels."""

import functools
from typing import Any

from kdtr.gpu.attention.params import Heads, Params
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.attention.tensor_maps import tensor_maps
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.plan import Plan

HOPPER_THREADS = 384
MLA_SHARED_QUERY_CHANNELS = 80

# By key size: the rows and keys of a tile, the pipeline's stages, and the rows that one
# producer warp loads. At size 256, queries and accumulators do not fit the registers together.
_HOPPER_TILES = {64: (128, 9, 32), 128: (128, 7, 32), 576: (64, 3, 8)}


@functools.cache
def hopper_tiling(heads: Heads, target: DeviceProperties) -> Tiling | None:
    """None where this path does not serve."""
    if target.capability != 90 or heads.key_size not in _HOPPER_TILES:
        return None
    size, stages, copies = _HOPPER_TILES[heads.key_size]
    ring = ("KEY_SIZE", heads.key_size), ("STAGES", stages), ("WARP_COPIES", copies)
    channels = stages * heads.key_size + heads.values_in_keys * MLA_SHARED_QUERY_CHANNELS
    kernel = Kernel(
        "attention/hopper_mla" if heads.values_in_keys else "attention/hopper_gqa",
        (*tile_defines(heads, size, size), *ring),
        shared_bytes=size * channels * ELEMENT_BYTES,
        architecture="sm_90a",
        pdl=True,
    )
    return Tiling(kernel, HOPPER_THREADS, size, size, target.sm_count)


def cache_maps(plan: Plan, params: Params) -> Any:
    *_, copies = _HOPPER_TILES[params.heads.key_size]
    keys, values = (plan[name] for name in params.cache_names)
    return tensor_maps(keys, values, copies, plan.device)


ROWS = 64
WARP_ROWS = 16
STAGES = 2
ROW_PADDING = 16
RESERVED_SHARED_BYTES = 1536  # for each CTA: the driver's share, and the kernel's variables

# By key size: the keys in a tile, and the CTAs whose registers fit one SM.
_PORTABLE_TILES = {64: (64, 4), 128: (64, 3), 256: (32, 2), 576: (32, 1)}


@functools.cache
def portable_tiling(heads: Heads, target: DeviceProperties) -> Tiling:
    keys, ctas = _PORTABLE_TILES[heads.key_size]
    warps_per_row = 2 if heads.values_in_keys else 1
    threads = ROWS // WARP_ROWS * warps_per_row * 32
    tile_bytes = keys * (heads.key_size * ELEMENT_BYTES + ROW_PADDING)
    if heads.values_in_keys:
        shared_bytes = STAGES * tile_bytes + warps_per_row * ROWS * keys * 4  # and the scores
    else:
        shared_bytes = STAGES * 2 * tile_bytes
    ctas = max(1, min(ctas, target.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)))
    defines = (
        *tile_defines(heads, ROWS, keys),
        ("KEY_SIZE", heads.key_size),
        ("VALUES_IN_KEYS", int(heads.values_in_keys)),
        ("WARPS_PER_ROW", warps_per_row),
        ("MIN_BLOCKS", ctas),
    )
    kernel = Kernel("attention/portable", defines, shared_bytes)
    return Tiling(kernel, threads, ROWS, keys, ctas * target.sm_count)
