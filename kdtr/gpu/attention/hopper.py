"""The tiles of `hopper_mla.cu` and `hopper_gqa.cu`."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import ELEMENT_BYTES, Tiling, loader_defines, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

WARPGROUP_ROWS, WARPGROUP_THREADS = 64, 128
PANEL_CHANNELS, PANEL_BYTES = 64, 128
HOPPER_SHARED_BYTES = 224 << 10
# By the producer warpgroups and a tile's rows: a producer's and a consumer's registers (0 leaves
# them as they are), and the loads that a producer's thread has room for while it widens a tile.
REGISTERS = {
    (1, 64): (0, 0, 8),
    (1, 128): (56, 224, 4),
    (1, 136): (56, 200, 4),
    (1, 192): (32, 160, 2),
    (2, 128): (32, 224, 2),
    (2, 136): (40, 168, 2),
}
# A narrow consumer's rows, its registers, and the shared memory for its P and its reductions.
NARROW_ROWS, NARROW_REGISTERS, NARROW_BYTES = 8, 56, 2176
MOST_STAGES = 8
# With one consumer and a 16-bit cache, memory sets the pace, and a longer ring is slower.
LONE_CONSUMER_RING_BYTES = 128 << 10
# Beside the stages of `hopper_mla.cu`, by whether values are in keys: a part of Q, and GQA's P.
SPARE_CHANNELS = {True: 80, False: 144}
# By a tile's rows, in microseconds: a tile of keys; the same if its keys are widened; and the
# prologue, epilogue and merge with values of 128. They are fitted to an H100.
TILE_TIMES = {64: (1.1, 1.55, 3), 128: (1.9, 2.2, 4), 136: (2.0, 2.3, 6), 192: (2.8, 3.0, 5)}
TILE_VALUES = 128 * 256  # of the tiles that were timed


class _Pipeline(NamedTuple):
    consumers: int
    keys: int
    queries_in_registers: bool
    overlap: bool
    narrow: bool = False


def _padded(size: int) -> int:
    return -(-size // PANEL_CHANNELS) * PANEL_CHANNELS


def _pipelines(heads: Heads) -> list[_Pipeline]:
    """A consumer's registers decide. See `REGISTERS`."""
    key_size, value_size = _padded(heads.key_size), _padded(heads.value_size)
    if max(key_size, value_size) > 128:
        return [_Pipeline(n, 64, key_size + value_size <= 320, True) for n in (1, 2)]
    # A soft cap needs the registers that the queries would take.
    whole = [_Pipeline(n, 128, n + heads.softcap < 3, n < 3 or value_size == 64) for n in (1, 2, 3)]
    return [*whole, _Pipeline(2, 128, False, not _widens_keys(heads), narrow=True)]


def _widens_keys(heads: Heads) -> bool:
    return heads.cache_bytes == 1 and not heads.fp8_query


def _hopper_gqa(heads: Heads, pipeline: _Pipeline, sm_count: int) -> Tiling:
    float8 = _widens_keys(heads)
    # One producer keeps up with one consumer, and three consumers leave no registers for a second.
    producers = 2 if float8 and pipeline.consumers == 2 else 1
    rows = pipeline.consumers * WARPGROUP_ROWS + pipeline.narrow * NARROW_ROWS
    producer_registers, consumer_registers, widen_batch = REGISTERS[producers, rows]
    threads = (producers + pipeline.consumers + pipeline.narrow) * WARPGROUP_THREADS
    key_bytes = -(-heads.key_size * (1 if heads.fp8_query else 2) // PANEL_BYTES) * PANEL_BYTES
    own_bytes = rows * key_bytes + pipeline.narrow * NARROW_BYTES
    stage_bytes = pipeline.keys * max(key_bytes, _padded(heads.value_size) * ELEMENT_BYTES)
    stages = min((HOPPER_SHARED_BYTES - own_bytes) // stage_bytes, MOST_STAGES)
    if pipeline.consumers == 1 and heads.cache_bytes == 2:
        stages = min(stages, -(-LONE_CONSUMER_RING_BYTES // stage_bytes))
    stages -= stages % 2 * heads.fp8_query  # so that a stage always holds keys, or always values
    defines = tile_defines(
        heads,
        threads,
        rows,
        pipeline.keys,
        **loader_defines(
            heads, 4 * producers, stages, spreads=(1 + float8, 2 // heads.cache_bytes)
        ),
        PRODUCER_REGISTERS=producer_registers,
        CONSUMER_REGISTERS=consumer_registers,
        NARROW_REGISTERS=pipeline.narrow * NARROW_REGISTERS,
        WIDEN_BATCH=widen_batch,
        QUERIES_IN_REGISTERS=int(pipeline.queries_in_registers),
        OVERLAP=int(pipeline.overlap),
    )
    time, widening_time, split_time = TILE_TIMES[rows]
    share = pipeline.keys * (_padded(heads.key_size) + _padded(heads.value_size)) / TILE_VALUES
    widening_time *= (1 + share) / 2
    times = widening_time if float8 else time, split_time * max(heads.value_size // 128, 1)
    shared_bytes = own_bytes + stages * stage_bytes
    kernel = Kernel("attention/hopper_gqa", defines, shared_bytes, "sm_90a", pdl=True)
    return Tiling(kernel, threads, rows, pipeline.keys, sm_count, *times)


def _hopper_mla(heads: Heads, sm_count: int) -> Tiling:
    size, stages, threads = WARPGROUP_ROWS, 3, 3 * WARPGROUP_THREADS
    defines = tile_defines(heads, threads, size, size, **loader_defines(heads, 8, stages))
    channels = stages * heads.key_size + SPARE_CHANNELS[heads.values_in_keys]
    shared_bytes = size * channels * ELEMENT_BYTES
    kernel = Kernel("attention/hopper_mla", defines, shared_bytes, "sm_90a", pdl=True)
    return Tiling(kernel, threads, size, size, sm_count)


@functools.cache
def hopper_tilings(heads: Heads, target: DeviceProperties) -> list[Tiling]:
    """None at all where these kernels do not serve."""
    if heads.cache_bytes == 1 and (heads.values_in_keys or heads.value_size == 512):
        return []
    if heads.value_size == 512:
        return [_hopper_mla(heads, target.sm_count)]
    return [_hopper_gqa(heads, pipeline, target.sm_count) for pipeline in _pipelines(heads)]
