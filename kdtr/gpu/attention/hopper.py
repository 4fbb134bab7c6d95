"""Tile sizes and TMA descriptors of `hopper_mla.cu` and `hopper_gqa.cu`."""

import functools
from typing import Any

from kdtr.gpu.attention.params import Heads, Params
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.attention.tensor_maps import tensor_maps
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.plan import Plan

THREADS = 384
MLA_SHARED_QUERY_CHANNELS = 80

# By key size: the rows and keys of a tile, the pipeline's stages, and the rows that one
# producer warp loads. At size 256, queries and accumulators do not fit the registers together.
_TILES = {64: (128, 9, 32), 128: (128, 7, 32), 576: (64, 3, 8)}


@functools.cache
def tiling(heads: Heads, target: DeviceProperties) -> Tiling | None:
    """None where this path does not serve."""
    if target.capability != 90 or heads.key_size not in _TILES:
        return None
    size, stages, copies = _TILES[heads.key_size]
    ring = ("KEY_SIZE", heads.key_size), ("STAGES", stages), ("WARP_COPIES", copies)
    channels = stages * heads.key_size + heads.values_in_keys * MLA_SHARED_QUERY_CHANNELS
    kernel = Kernel(
        "attention/hopper_mla" if heads.values_in_keys else "attention/hopper_gqa",
        (*tile_defines(heads, size, size), *ring),
        shared_bytes=size * channels * ELEMENT_BYTES,
        architecture="sm_90a",
        pdl=True,
    )
    return Tiling(kernel, THREADS, size, size, target.sm_count)


def cache_maps(plan: Plan, params: Params) -> Any:
    *_, copies = _TILES[params.heads.key_size]
    keys, values = (plan[name] for name in params.cache_names)
    return tensor_maps(keys, values, copies, plan.device)
