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
MOST_STAGES = 8
MLA_SHARED_QUERY_CHANNELS = 80
# Microseconds on an H100: for a tile of keys, by the number of consumer warpgroups, and for each
# consumer's share of the epilogue and the merge, with values of 128.
TILE_TIMES, CONSUMER_TIME = {1: 1.4, 2: 2.0, 3: 2.75}, 1.3


class _Pipeline(NamedTuple):
    consumers: int
    keys: int
    queries_in_registers: bool
    overlap: bool


def _padded(size: int) -> int:
    return -(-size // PANEL_CHANNELS) * PANEL_CHANNELS


def _pipelines(key_size: int, value_size: int) -> list[_Pipeline]:
    """The registers decide. A consumer has 224, or 160 if there are three."""
    if max(key_size, value_size) > 128:
        return [_Pipeline(n, 64, key_size + value_size <= 320, True) for n in (1, 2)]
    return [_Pipeline(n, 128, n < 3, n < 3 or value_size == 64) for n in (1, 2, 3)]


def _hopper_gqa(heads: Heads, pipeline: _Pipeline, sm_count: int) -> Tiling:
    # One producer keeps up with one consumer, and three consumers leave no registers for a second.
    producers = 2 if heads.cache_dtype != heads.dtype and pipeline.consumers == 2 else 1
    producer_registers, consumer_registers, widen_batch = REGISTERS[producers, pipeline.consumers]
    rows = pipeline.consumers * WARPGROUP_ROWS
    threads = (producers + pipeline.consumers) * WARPGROUP_THREADS
    query_bytes = rows * _padded(heads.key_size) * ELEMENT_BYTES
    stage_bytes = pipeline.keys * _padded(max(heads.key_size, heads.value_size)) * ELEMENT_BYTES
    stages = min((HOPPER_SHARED_BYTES - query_bytes) // stage_bytes, MOST_STAGES)
    defines = tile_defines(
        heads,
        threads,
        rows,
        pipeline.keys,
        STAGES=stages,
        LOADER_WARPS=4 * producers,
        PRODUCER_REGISTERS=producer_registers,
        CONSUMER_REGISTERS=consumer_registers,
        WIDEN_BATCH=widen_batch,
        QUERIES_IN_REGISTERS=int(pipeline.queries_in_registers),
        OVERLAP=int(pipeline.overlap),
    )
    split_time = CONSUMER_TIME * pipeline.consumers * max(heads.value_size // 128, 1)
    times = TILE_TIMES[pipeline.consumers], split_time
    shared_bytes = query_bytes + stages * stage_bytes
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
    if heads.values_in_keys:
        return [_hopper_mla(heads, target.sm_count)]
    pipelines = _pipelines(_padded(heads.key_size), _padded(heads.value_size))
    return [_hopper_gqa(heads, pipeline, target.sm_count) for pipeline in pipelines]
