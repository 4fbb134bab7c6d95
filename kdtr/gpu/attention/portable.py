"""The tiles of `portable.cu`."""

import functools

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

ROWS = 64
WARP_ROWS = 16
STAGES = 2
ROW_PADDING = 16
RESERVED_SHARED_BYTES = 1536  # for each CTA: the driver's share, and the kernel's variables

# Up to each head size: the keys in a tile, and the CTAs whose registers fit one SM.
_TILES = {64: (64, 4), 128: (64, 3), 256: (32, 2), 576: (32, 1)}


@functools.cache
def portable_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    """None at all where this path does not serve."""
    if heads.key_size != heads.value_size and not heads.values_in_keys:
        return []
    if heads.key_size not in _TILES or heads.cache_dtype != heads.dtype or heads.softcap:
        return []
    keys, ctas = _TILES[heads.key_size]
    warps_per_row = 2 if heads.values_in_keys else 1
    threads = ROWS // WARP_ROWS * warps_per_row * 32
    tile_bytes = keys * (heads.key_size * ELEMENT_BYTES + ROW_PADDING)
    if heads.values_in_keys:
        shared_bytes = STAGES * tile_bytes + warps_per_row * ROWS * keys * 4  # and the scores
    else:
        shared_bytes = STAGES * 2 * tile_bytes
    ctas = max(1, min(ctas, target.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)))
    defines = tile_defines(
        heads,
        threads,
        ROWS,
        keys,
        VALUES_IN_KEYS=int(heads.values_in_keys),
        WARPS_PER_ROW=warps_per_row,
        MIN_BLOCKS=ctas,
    )
    kernel = Kernel("attention/portable", defines, shared_bytes)
    return [Tiling(kernel, threads, ROWS, keys, ctas * target.sm_count)]
