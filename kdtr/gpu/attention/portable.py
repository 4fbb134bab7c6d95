"""The tiles of `portable.cu`."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

BLOCK_ROWS = 16
LINE_BYTES = 128
RESERVED_SHARED_BYTES = 1536  # for each CTA: the driver's share, and the kernel's variables


class _Layout(NamedTuple):
    """How a CTA's warps divide a tile. `portable.cu` explains the terms."""

    rows: int
    keys: int
    stages: int
    ctas: int  # whose registers fit one SM
    row_blocks: int = 1
    key_parts: int = 1
    value_parts: int = 1
    queries_in_registers: bool = True
    copy_at: int = 0
    swizzle: int = 1


def _layouts(heads: Heads) -> list[_Layout]:
    if heads.value_size == 512:
        return [_Layout(64, 32, 2, 1, key_parts=2, value_parts=8)]
    if max(heads.key_size, heads.value_size) > 128:
        return [_Layout(64, 32, 4, 2)]
    return [_Layout(64, 64, 4, 4 if heads.key_size + heads.value_size == 128 else 3)]


def _shared_bytes(heads: Heads, layout: _Layout) -> int:
    def row_bytes(channels: int) -> int:
        if not layout.swizzle:
            return channels * ELEMENT_BYTES + 16
        return -(-channels * ELEMENT_BYTES // LINE_BYTES) * LINE_BYTES

    tiles = layout.stages * layout.keys * row_bytes(max(heads.key_size, heads.value_size))
    each_row = 0 if layout.queries_in_registers else row_bytes(heads.key_size)
    if layout.value_parts > 1:  # probabilities, partial scores and two factors
        each_row += layout.keys * (ELEMENT_BYTES + 4 * (layout.key_parts - 1)) + 2 * 4
    return LINE_BYTES + tiles + layout.rows * each_row


def _tiling(heads: Heads, layout: _Layout, target: DeviceProperties) -> Tiling:
    threads = layout.rows // BLOCK_ROWS // layout.row_blocks * layout.key_parts * 32
    shared_bytes = _shared_bytes(heads, layout)
    ctas = max(1, min(layout.ctas, target.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)))
    defines = tile_defines(
        heads,
        threads,
        layout.rows,
        layout.keys,
        VALUES_IN_KEYS=int(heads.values_in_keys),
        STAGES=layout.stages,
        ROW_BLOCKS=layout.row_blocks,
        KEY_PARTS=layout.key_parts,
        VALUE_PARTS=layout.value_parts,
        QUERIES_IN_REGISTERS=int(layout.queries_in_registers),
        MIN_BLOCKS=ctas,
        COPY_AT=layout.copy_at,
        SWIZZLE=layout.swizzle,
    )
    kernel = Kernel("attention/portable", defines, shared_bytes, pdl=True)
    return Tiling(kernel, threads, layout.rows, layout.keys, ctas * target.sm_count)


@functools.cache
def portable_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    return [_tiling(heads, layout, target) for layout in _layouts(heads)]
