"""The tiles of `portable.cu`."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

BLOCK_ROWS, WARP_THREADS = 16, 32
PANEL_CHANNELS, LINE_BYTES = 64, 128
BUFFERS = 2
REGISTER_PANELS = 6  # of queries and output together, that a warp holds of its block
RESERVED_SHARED_BYTES = 1536  # for each CTA: the driver's share, and the kernel's variables
# Microseconds on an H100. For a tile of keys: a constant, more for each warp on the SM, and more
# for each CTA that widens float8. And for each warp's share of the epilogue and the merge.
TILE_TIME, WARP_TILE_TIME, WIDENING_TIME, WARP_TIME = 0.45, 0.35, 1.0, 0.5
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
    if size >= 512:
        return [_Layout(64, 32, 1)]
    if size > 256:
        return [_Layout(64, 32, 2), _Layout(128, 32, 1)]
    if size > 128:
        return [_Layout(64, 64, 2), _Layout(112, 64, 1), _Layout(128, 64, 1)]
    if size > 64:
        return [_Layout(64, 128, 2), _Layout(128, 128, 1)]
    return [_Layout(64, 128, 3), _Layout(64, 64, 4)]


def _tilings(heads: Heads, layout: _Layout, target: DeviceProperties) -> list[Tiling]:
    """One kernel, with each number of CTAs that an SM can hold: fewer leave less to merge."""
    wide, float8 = heads.value_size == 512, heads.cache_dtype != heads.dtype
    warps = layout.rows // BLOCK_ROWS * (2 if wide else 1)
    threads = warps * WARP_THREADS
    ping_pong = wide and heads.values_in_keys and not float8  # two warps would widen too slowly
    panels = _panels(heads.key_size), _panels(heads.value_size)
    shared_panels = 0 if wide else max(sum(panels) - REGISTER_PANELS, 0)
    lines = 1 + BUFFERS * layout.keys * max(panels) + layout.rows * shared_panels  # 1 to align
    exchange = layout.keys * (4 + ELEMENT_BYTES) + 2 * 4  # a row's scores, probabilities, factors
    shared_bytes = lines * LINE_BYTES + wide * layout.rows * exchange
    fit = target.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
    most_ctas = max(1, min(layout.most_ctas, fit))
    defines = tile_defines(
        heads,
        threads,
        layout.rows,
        layout.keys,
        VALUES_IN_KEYS=int(heads.values_in_keys),
        WIDE=int(wide),
        PING_PONG=int(ping_pong),
        LOADER_WARPS=warps // 4 if ping_pong else warps,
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
            TILE_TIME + ctas * share * (warps * WARP_TILE_TIME + float8 * WIDENING_TIME),
            ctas * warps * WARP_TIME,
        )
        for ctas in range(1, most_ctas + 1)
    ]


@functools.cache
def portable_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    return [each for layout in _layouts(heads) for each in _tilings(heads, layout, target)]
