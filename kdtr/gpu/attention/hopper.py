"""The tiles of `hopper_mla.cu` and `hopper_gqa.cu`."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

WARPGROUP_ROWS, WARPGROUP_THREADS = 64, 128
PANEL_CHANNELS = 64
HOPPER_SHARED_BYTES = 224 << 10
# By the number of producer and consumer warpgroups: each one's registers (0 leaves them as they
# are), and the loads that a producer's thread has room for while it widens a float8 tile.
REGISTERS = {
    (1, 1): (0, 0, 8),
    (1, 2): (56, 224, 4),
    (1, 3): (32, 160, 2),
    (2, 2): (32, 224, 2),
}
# With a narrow consumer: its rows and registers, the same three figures as above, and the shared
# memory for its P and its reductions.
NARROW_ROWS, NARROW_REGISTERS, REGISTERS_BESIDE_NARROW, NARROW_BYTES = 8, 56, (56, 200, 4), 2176
MOST_STAGES = 8
MLA_SHARED_QUERY_CHANNELS = 80
# By a tile's rows: the microseconds for a tile of keys, and for the prologue, epilogue and merge
# with values of 128. They are fitted to choose the tiling that is quickest on an H100.
TILE_TIMES = {64: (1.1, 3.0), 128: (1.9, 4.0), 136: (2.0, 6.0), 192: (2.8, 5.0)}
LONE_WIDENER_FACTOR = 1.15  # three consumers wait for the one producer that widens a float8 cache


class _Pipeline(NamedTuple):
    consumers: int
    keys: int
    queries_in_registers: bool
    overlap: bool
    narrow: bool = False


def _padded(size: int) -> int:
    return -(-size // PANEL_CHANNELS) * PANEL_CHANNELS


def _pipelines(key_size: int, value_size: int, float8: bool) -> list[_Pipeline]:
    """The registers decide. A consumer has 224, or 160 if there are three."""
    if max(key_size, value_size) > 128:
        return [_Pipeline(n, 64, key_size + value_size <= 320, True) for n in (1, 2)]
    whole = [_Pipeline(n, 128, n < 3, n < 3 or value_size == 64) for n in (1, 2, 3)]
    return whole if float8 else [*whole, _Pipeline(2, 128, False, True, narrow=True)]


def _hopper_gqa(heads: Heads, pipeline: _Pipeline, sm_count: int) -> Tiling:
    float8 = heads.cache_dtype != heads.dtype
    # One producer keeps up with one consumer, and three consumers leave no registers for a second.
    producers = 2 if float8 and pipeline.consumers == 2 else 1
    producer_registers, consumer_registers, widen_batch = (
        REGISTERS_BESIDE_NARROW if pipeline.narrow else REGISTERS[producers, pipeline.consumers]
    )
    rows = pipeline.consumers * WARPGROUP_ROWS + pipeline.narrow * NARROW_ROWS
    threads = (producers + pipeline.consumers + pipeline.narrow) * WARPGROUP_THREADS
    own_bytes = rows * _padded(heads.key_size) * ELEMENT_BYTES + pipeline.narrow * NARROW_BYTES
    stage_bytes = pipeline.keys * _padded(max(heads.key_size, heads.value_size)) * ELEMENT_BYTES
    stages = min((HOPPER_SHARED_BYTES - own_bytes) // stage_bytes, MOST_STAGES)
    defines = tile_defines(
        heads,
        threads,
        rows,
        pipeline.keys,
        STAGES=stages,
        LOADER_WARPS=4 * producers,
        PRODUCER_REGISTERS=producer_registers,
        CONSUMER_REGISTERS=consumer_registers,
        NARROW_REGISTERS=pipeline.narrow * NARROW_REGISTERS,
        WIDEN_BATCH=widen_batch,
        QUERIES_IN_REGISTERS=int(pipeline.queries_in_registers),
        OVERLAP=int(pipeline.overlap),
        VALUES_IN_KEYS=int(heads.values_in_keys),
    )
    time, split_time = TILE_TIMES[rows]
    time *= LONE_WIDENER_FACTOR if float8 and pipeline.consumers == 3 else 1
    times = time, split_time * max(heads.value_size // 128, 1)
    shared_bytes = own_bytes + stages * stage_bytes
    kernel = Kernel("attention/hopper_gqa", defines, shared_bytes, "sm_90a", pdl=True)
    return Tiling(kernel, threads, rows, pipeline.keys, sm_count, *times)


def _hopper_mla(heads: Heads, sm_count: int) -> Tiling:
    size, stages, threads = WARPGROUP_ROWS, 3, 3 * WARPGROUP_THREADS
    defines = tile_defines(heads, threads, size, size, STAGES=stages, LOADER_WARPS=8, WIDEN_BATCH=2)
    shared_bytes = size * (stages * heads.key_size + MLA_SHARED_QUERY_CHANNELS) * ELEMENT_BYTES
    kernel = Kernel("attention/hopper_mla", defines, shared_bytes, "sm_90a", pdl=True)
    return Tiling(kernel, threads, size, size, sm_count)


@functools.cache
def hopper_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    """None at all where this path does not serve."""
    if target.capability != 90 or heads.key_size == 512:
        return []
    if heads.value_size == 512:
        return [_hopper_mla(heads, target.sm_count)]
    sizes = _padded(heads.key_size), _padded(heads.value_size)
    pipelines = _pipelines(*sizes, float8=heads.cache_dtype != heads.dtype)
    return [_hopper_gqa(heads, pipeline, target.sm_count) for pipeline in pipelines]
