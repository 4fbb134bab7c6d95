"""The grid of the stream-K scheduler (`stream_k.cuh`), which depends on shapes alone."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from kdtr.gpu.attention.params import DIVIDER, Heads, Params, divider, type_defines
from kdtr.gpu.runtime.device import device_properties
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.launch import Launch, c_struct, filled
from kdtr.gpu.runtime.plan import Plan
from kdtr.spec.limits import INT32_MAX
from kdtr.spec.values import integer

STREAM_K = c_struct(
    "StreamK",
    {
        "partial_output partial_lse boundaries": np.uint64,
        "group_size group_count passes overhead_tiles may_split parts turns": np.int32,
        "by_parts by_groups by_passes": DIVIDER,
    },
)

ELEMENT_BYTES = 2
LSE_BYTES = 4
RESERVED_SHARED_BYTES = 2 << 10  # for each CTA: the driver's share, and the kernel's variables
OVERHEAD_KEYS = 128  # a row tile's prologue and epilogue take about as long as this many keys
RIDGE = 250  # the roofline's ridge point: below this many FLOPs a byte, memory sets the pace
MOST_UNSPLIT_TILES = 4  # a work unit of so few tiles ends sooner than its parts' merge would
MERGE_THREADS = 256
MERGE_THREADS_PER_SM = 1024
BOUNDARY_BYTES = 16


class Tiling(NamedTuple):
    """A tensor-core kernel, and how it cuts the work."""

    kernel: Kernel
    threads: int
    rows: int
    keys: int
    ctas: int  # that run on the GPU at once
    # These choose among the tilings of the same heads, so any unit of time serves.
    time: float = 1.0  # of one CTA, for a tile of keys
    split_time: float = 0.0  # to store and merge partial results


def tile_defines(
    heads: Heads, threads: int, rows: int, keys: int, **more: int
) -> tuple[tuple[str, int | str], ...]:
    sizes = {"KEY_SIZE": heads.key_size, "VALUE_SIZE": heads.value_size, "THREADS": threads}
    return (*type_defines(heads), *(sizes | {"TILE_ROWS": rows, "TILE_KEYS": keys} | more).items())


def loader_defines(
    heads: Heads, warps: int, stages: int, tma: bool = True, spreads: tuple[int, int] = (1, 1)
) -> dict[str, int]:
    return {
        "LOADER_WARPS": warps,
        "STAGES": stages,
        "TMA": int(tma),
        "KEY_SPREAD": spreads[0],
        "VALUE_SPREAD": spreads[1],
        "VALUES_IN_KEYS": int(heads.values_in_keys),
    }


def merge_kernel(heads: Heads, tiling: Tiling) -> Kernel:
    # Only the output's type and size matter, so other heads can share the compiled kernel.
    output = Heads(heads.dtype, heads.dtype, 0, heads.value_size, False)
    defines = tile_defines(output, MERGE_THREADS, tiling.rows, 64)
    return Kernel("attention/merge", defines, pdl=tiling.kernel.pdl)


def _workspace_parts(heads: Heads, tiling: Tiling) -> tuple[int, int, int]:
    """The bytes of two partial row tiles for each CTA, of their lse, and of the splits."""
    rows = 2 * tiling.ctas * tiling.rows
    return rows * heads.value_size * ELEMENT_BYTES, rows * LSE_BYTES, tiling.ctas * BOUNDARY_BYTES


def workspace_size(heads: Heads, tiling: Tiling) -> int:
    return sum(_workspace_parts(heads, tiling))


@functools.lru_cache(maxsize=1024)
def _passes(heads: Heads, tiling: Tiling, row_tiles: int) -> int:
    """How many times to go over the keys, each time with one CTA group's row tiles.

    Smaller groups leave fewer CTAs idle, but each pass reads the cache again.
    """
    channels = heads.key_size + heads.value_size
    key_bytes = ELEMENT_BYTES * (heads.key_size if heads.values_in_keys else channels)
    operations_a_byte = 2 * row_tiles * tiling.rows * channels / key_bytes

    def relative_time(passes: int) -> float:
        size = -(-row_tiles // passes)
        busy = tiling.ctas // size * row_tiles / passes / tiling.ctas
        return max(1 / busy, passes * RIDGE / operations_a_byte)

    sizes = range(min(row_tiles, tiling.ctas), 0, -1)
    return min((-(-row_tiles // size) for size in sizes), key=relative_time)


def _unit_tiles(params: Params, tiling: Tiling) -> int:
    """The most tiles that one request's keys can touch."""
    return -(-(params.most_keys - 1) // tiling.keys) + 1


def estimated_time(plan: Plan, params: Params, tiling: Tiling) -> float:
    """Lengths are known only on the device, so this supposes that the page table is full."""
    row_tiles = plan.sizes["B"] * plan.sizes["H_kv"] * -(-params.rows // tiling.rows)
    tiles, waves = _unit_tiles(params, tiling), row_tiles / tiling.ctas
    if tiles <= MOST_UNSPLIT_TILES:
        return math.ceil(waves) * tiles * tiling.time
    return tiling.split_time + max(waves * tiles, 1) * tiling.time


def tiled_launches(plan: Plan, params: Params, tiling: Tiling, **more: Any) -> list[Launch]:
    """The tiling's kernel, with any further arguments, and the merge of what it split."""
    heads = params.heads
    row_tiles = -(-params.rows // tiling.rows)
    passes = _passes(heads, tiling, row_tiles)
    size = -(-row_tiles // passes)
    count = tiling.ctas // size
    overhead = -(-OVERHEAD_KEYS // tiling.keys)
    units = plan.sizes["B"] * plan.sizes["H_kv"] * passes
    unit_tiles = _unit_tiles(params, tiling)
    integer(
        "the most key tiles that these shapes allow",
        units * (unit_tiles + overhead),
        0,
        INT32_MAX // 2,
    )
    may_split = unit_tiles > MOST_UNSPLIT_TILES

    output_bytes, lse_bytes, boundary_bytes = _workspace_parts(heads, tiling)
    partial_output = plan.workspace(output_bytes + lse_bytes + boundary_bytes)
    partial_lse = partial_output + output_bytes
    parts = max(count // max(units, 1) * may_split, 1)
    scheduler = filled(
        STREAM_K,
        partial_output=partial_output,
        partial_lse=partial_lse,
        boundaries=partial_lse + lse_bytes,
        group_size=size,
        group_count=count,
        passes=passes,
        overhead_tiles=overhead,
        may_split=may_split,
        parts=parts,
        turns=-(-units // count),
        by_parts=divider(parts),
        by_groups=divider(count),
        by_passes=divider(passes),
    )
    threads = MERGE_THREADS_PER_SM * device_properties(plan.device).sm_count
    merge_grid = size, (count - 1) * may_split, max(1, threads // MERGE_THREADS // tiling.ctas)
    if not units:
        return []
    given = {"p": params.struct, "sk": scheduler}
    return [
        plan.launch(tiling.kernel, (size, count), tiling.threads, **given, **more),
        plan.launch(merge_kernel(heads, tiling), merge_grid, MERGE_THREADS, **given),
    ]
