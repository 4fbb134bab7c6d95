"""The tiles of `portable.cu`."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import RESERVED_SHARED_BYTES, Tiling, loader_defines, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

BLOCK_ROWS, WARP_THREADS = 16, 32
PANEL_CHANNELS, PANEL_BYTES = 64, 128
STAGES = 2
MOST_SIZE = 256
REGISTER_PANELS = 6  # of queries and output together, that a warp holds of its block
# Microseconds on an H100. For a tile of keys: a constant, and more for each warp on the SM. And
# for each warp's share of the epilogue and the merge.
TILE_TIME, WARP_TILE_TIME, WARP_TIME = 0.9, 0.33, 0.5
TIMED_TILE_VALUES = 128 * 256


class _Layout(NamedTuple):
    rows: int
    keys: int
    most_ctas: int  # whose registers fit one SM


def _panels(size: int) -> int:
    return -(-size // PANEL_CHANNELS)


def _layouts(heads: Heads) -> list[_Layout]:
    """Tiles of keys are as large as shared memory allows, which spreads each tile's overhead."""
    size = max(heads.key_size, heads.value_size)
    if size > 128:
        return [_Layout(64, 64, 2), _Layout(128, 64, 1)]
    if size > 64:
        return [_Layout(64, 128, 2), _Layout(128, 128, 1)]
    return [_Layout(64, 64, 4)]


def _tilings(heads: Heads, layout: _Layout, target: DeviceProperties) -> list[Tiling]:
    """One kernel, with each number of CTAs that an SM can hold: fewer leave less to merge."""
    warps = layout.rows // BLOCK_ROWS
    threads = warps * WARP_THREADS
    panels = _panels(heads.key_size), _panels(heads.value_size)
    shared_panels = max(sum(panels) - REGISTER_PANELS, 0)
    shared_bytes = (STAGES * layout.keys * max(panels) + layout.rows * shared_panels) * PANEL_BYTES
    fit = target.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
    most_ctas = max(1, min(layout.most_ctas, fit))
    defines = tile_defines(
        heads,
        threads,
        layout.rows,
        layout.keys,
        **loader_defines(heads, warps, STAGES, target.has_tma),
        SHARED_QUERY_PANELS=shared_panels,
        MIN_BLOCKS=most_ctas,
    )
    kernel = Kernel("attention/portable", defines, shared_bytes, pdl=True)
    share = layout.keys * (heads.key_size + heads.value_size) / TIMED_TILE_VALUES
    return [
        Tiling(
            kernel,
            threads,
            layout.rows,
            layout.keys,
            ctas * target.sm_count,
            TILE_TIME + ctas * share * warps * WARP_TILE_TIME,
            ctas * warps * WARP_TIME,
        )
        for ctas in range(1, most_ctas + 1)
    ]


@functools.cache
def portable_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    """None at all where this kernel does not serve."""
    if heads.cache_bytes == 1 or heads.key_size > MOST_SIZE:
        return []
    return [each for layout in _layouts(heads) for each in _tilings(heads, layout, target)]
