"""Tile sizes and launches of `hopper_mla.cu` and `hopper_gqa.cu`."""

import functools

from kdtr.gpu.attention.problem import Heads, Problem
from kdtr.gpu.attention.teams import ELEMENT_BYTES, Tiling, add_tiled, tile_defines
from kdtr.gpu.attention.tensor_maps import tensor_maps
from kdtr.gpu.runtime.device import Card
from kdtr.gpu.runtime.kernel import Kernel
from kdtr.gpu.runtime.plan import Plan

THREADS = 384
MLA_SHARED_QUERY_CHANNELS = 80

# By key size: the rows and keys of a tile, the tiles in the ring, and the rows that a warp copies.
# At size 256, queries and acc do not fit the registers together.
_TILES = {64: (128, 9, 32), 128: (128, 7, 32), 576: (64, 3, 8)}


@functools.cache
def tiling(heads: Heads, card: Card) -> Tiling | None:
    """None where this path does not serve."""
    if card.capability != 90 or heads.key_size not in _TILES:
        return None
    size, stages, copies = _TILES[heads.key_size]
    ring = ("KEY_SIZE", heads.key_size), ("STAGES", stages), ("WARP_COPIES", copies)
    channels = stages * heads.key_size + heads.values_in_keys * MLA_SHARED_QUERY_CHANNELS
    kernel = Kernel(
        "attention/hopper_mla" if heads.values_in_keys else "attention/hopper_gqa",
        (*tile_defines(heads, size, size), *ring),
        shared_bytes=size * channels * ELEMENT_BYTES,
        architecture="sm_90a",
        starts_early=True,
    )
    return Tiling(kernel, THREADS, size, size, card.multiprocessors)


def add_hopper(plan: Plan, problem: Problem, tiling: Tiling) -> None:
    *_, copies = _TILES[problem.heads.key_size]
    add_tiled(plan, problem, tiling, tensor_maps(*problem.caches, copies))
