"""The host's half of `schedule.cuh`: a grid that depends on shapes alone, and the merge."""

import functools
from typing import Any, NamedTuple

import numpy as np

from kdtr.arguments import INT32_MAX, integer
from kdtr.gpu.attention.problem import Heads, Problem
from kdtr.gpu.runtime.device import card
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan

TEAMS = np.dtype(
    [
        *((name, np.uint64) for name in ("partial_output", "partial_lse", "borders")),
        *((name, np.int32) for name in ("size", "count", "passes", "gap")),
    ]
)

ELEMENT_BYTES = 2
LSE_BYTES = 4
GAP_KEYS = 128  # starting and ending a unit takes about as long as this many keys
RIDGE = 250  # operations a byte, below which memory rather than arithmetic sets the pace
MERGE_THREADS = 256
MERGE_THREADS_EACH = 1024  # at most, for each multiprocessor
BORDER_BYTES = 16


class Tiling(NamedTuple):
    """A tensor-core kernel, and how it cuts the work."""

    kernel: Kernel
    threads: int
    rows: int
    keys: int
    blocks: int  # that run on the card at once


def tile_defines(heads: Heads, rows: int, keys: int) -> tuple[tuple[str, int | str], ...]:
    return (
        ("ELEMENT", heads.dtype),
        ("VALUE_SIZE", heads.value_size),
        ("TILE_ROWS", rows),
        ("TILE_KEYS", keys),
    )


def merge_kernel(heads: Heads, tiling: Tiling) -> Kernel:
    return Kernel(
        "attention/merge",
        (*tile_defines(heads, tiling.rows, tiling.keys), ("THREADS", MERGE_THREADS)),
        starts_early=tiling.kernel.starts_early,
    )


def _workspace_parts(heads: Heads, tiling: Tiling) -> tuple[int, int, int]:
    """The bytes of two partial row tiles for each block, of their lse, and of the borders."""
    rows = 2 * tiling.blocks * tiling.rows
    return rows * heads.value_size * ELEMENT_BYTES, rows * LSE_BYTES, tiling.blocks * BORDER_BYTES


def workspace_size(heads: Heads, tiling: Tiling) -> int:
    return sum(_workspace_parts(heads, tiling))


@functools.lru_cache(maxsize=1024)
def _passes(heads: Heads, tiling: Tiling, row_tiles: int) -> int:
    """How many times to go over the keys, each time with a team's worth of the row tiles.

    Smaller teams leave fewer blocks over, but each pass reads the cache again.
    """
    channels = heads.key_size + heads.value_size
    key_bytes = ELEMENT_BYTES * (heads.key_size if heads.values_in_keys else channels)
    operations_a_byte = 2 * row_tiles * tiling.rows * channels / key_bytes

    def relative_time(passes: int) -> float:
        size = -(-row_tiles // passes)
        busy = tiling.blocks // size * row_tiles / passes / tiling.blocks
        return max(1 / busy, passes * RIDGE / operations_a_byte)

    sizes = range(min(row_tiles, tiling.blocks), 0, -1)
    return min((-(-row_tiles // size) for size in sizes), key=relative_time)


def add_tiled(plan: Plan, problem: Problem, tiling: Tiling, *more: Any) -> None:
    """`more` holds any further arguments of the tiling's kernel."""
    heads = problem.heads
    row_tiles = -(-problem.rows // tiling.rows)
    passes = _passes(heads, tiling, row_tiles)
    size = -(-row_tiles // passes)
    count = tiling.blocks // size
    gap = -(-GAP_KEYS // tiling.keys)
    units = problem.batch * problem.kv_heads * passes
    longest_line = units * (problem.positions // tiling.keys + 1 + gap)
    integer("the most key tiles that these shapes allow", longest_line, 0, INT32_MAX // 2)

    output_bytes, lse_bytes, border_bytes = _workspace_parts(heads, tiling)
    workspace = plan.workspace(output_bytes + lse_bytes + border_bytes).pointer
    partial_lse = workspace + output_bytes
    borders = partial_lse + lse_bytes
    teams = np.array([(workspace, partial_lse, borders, size, count, passes, gap)], TEAMS)
    if problem.batch:
        arguments = (problem.packed, teams)
        threads = MERGE_THREADS_EACH * card(plan.device).multiprocessors
        slices = max(1, threads // MERGE_THREADS // tiling.blocks)
        plan.launches += [
            Launch(tiling.kernel, (size, count), tiling.threads, (*arguments, *more)),
            Launch(
                merge_kernel(heads, tiling), (size, count - 1, slices), MERGE_THREADS, arguments
            ),
        ]
