"""Tile sizes of `hopper_mla.cu` and `hopper_gqa.cu`."""

import functools

from kdtr.gpu.attention.problem import Heads
from kdtr.gpu.attention.teams import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.kernel import Kernel
from kdtr.gpu.runtime import Card

THREADS = 384
MLA_SHARED_QUERY_CHANNELS = 80
EXTRA_ROWS = 8  # see extra_rows.cuh
EXTRA_ROWS_COST = 1.1  # the time of a tile with them, over one without

# By key size: the rows and keys of a tile, and the tiles in the ring. At size 256, queries and sums
# do not fit the registers together.
_TILES = {64: (128, 9), 128: (128, 7), 576: (64, 3)}


def _tiling(heads: Heads, card: Card, extra_rows: int) -> Tiling:
    keys, stages = _TILES[heads.key_size]
    rows = keys + extra_rows
    beside_ring = MLA_SHARED_QUERY_CHANNELS if heads.values_in_keys else 0
    if extra_rows:  # their queries and two tiles' weights take the place of a stage
        stages, beside_ring = stages - 1, 3 * extra_rows
    kernel = Kernel(
        "attention/hopper_mla" if heads.values_in_keys else "attention/hopper_gqa",
        (*tile_defines(heads, rows, keys), ("KEY_SIZE", heads.key_size), ("STAGES", stages)),
        shared_bytes=keys * (stages * heads.key_size + beside_ring) * ELEMENT_BYTES,
        architecture="sm_90a",
        starts_early=True,
    )
    return Tiling(kernel, THREADS, rows, keys, card.multiprocessors)


@functools.cache
def tilings(heads: Heads, card: Card) -> list[Tiling]:
    """The plain one, then any with extra rows; none where this path does not serve."""
    if card.capability != 90 or heads.key_size not in _TILES:
        return []
    extras = (0,) if heads.values_in_keys else (0, EXTRA_ROWS)
    return [_tiling(heads, card, extra_rows) for extra_rows in extras]


def tiling(heads: Heads, card: Card, rows: int) -> Tiling | None:
    """The quickest for this many rows of one request and KV head."""

    def relative_time(tiling: Tiling) -> float:
        return -(-rows // tiling.rows) * (EXTRA_ROWS_COST if tiling.rows > tiling.keys else 1)

    return min(tilings(heads, card), key=relative_time, default=None)
