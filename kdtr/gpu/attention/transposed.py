"""The tiles of `transposed.cu`: any multiple of 8 rows that registers and shared memory allow."""

import functools
from typing import NamedTuple

from kdtr.gpu.attention.params import Heads
from kdtr.gpu.attention.stream_k import RESERVED_SHARED_BYTES, Tiling, loader_defines, tile_defines
from kdtr.gpu.runtime.device import DeviceProperties
from kdtr.gpu.runtime.kernel import Kernel

WARP_THREADS, TEAM_WARPS = 32, 4
PANEL_BYTES = 128
MOST_ROWS = 136
LEAST_STAGES, MOST_STAGES = 3, 16
BARRIER_BYTES = 512
# A thread's registers, which come in eights: of all teams together, at most, and the loader's.
ALL_REGISTERS, MOST_REGISTERS, LOADER_REGISTERS = 512, 248, 32
OTHER_REGISTERS = 24  # of a thread that multiplies, beside its operands and accumulators
# More for each team with the largest batches. With less, the compiler may serialize every wgmma.
SLACK = 0, 8, 0, 16
# Microseconds on an H100, with mma.sync and with wgmma. A tile of keys takes a constant, more for
# each row, more for each thousand scores, and more for each thousand channels that are widened.
TILE_TIMES = {False: (0.3, 0.0064, 0.07, 0.0), True: (0.1, 0.0075, 0.0, 1.3)}
# The prologue, epilogue and merge take a constant, and more for each thousand outputs.
SPLIT_TIME, OUTPUT_TIME = 4.0, 0.25


def _up(count: int, step: int) -> int:
    return -(-count // step) * step


class _Layout(NamedTuple):
    heads: Heads
    target: DeviceProperties
    wgmma: bool
    rows: int

    @property
    def key_parts(self) -> int:
        """The warps that share 16 keys, so that the queries fit their registers."""
        size = max(self.heads.key_size, self.heads.value_size)
        return 1 if self.wgmma or size <= 128 else 2 if size <= 256 else 4

    @property
    def keys(self) -> int:
        return 16 * TEAM_WARPS // self.key_parts

    @property
    def float8_mma(self) -> bool:
        return self.heads.fp8_query and (self.wgmma or self.target.has_float8_mma)

    @property
    def key_steps(self) -> int:
        return -(-self.heads.key_size // (self.key_parts * (32 if self.float8_mma else 16)))

    @property
    def softmax_teams(self) -> int:
        """mma.sync blocks its warp, so the softmax gets a team, if registers can be moved to it."""
        return int(not self.wgmma and self.target.has_tma)

    @property
    def value_teams(self) -> int:
        return 2 if self.wgmma and self.heads.value_size in (256, 512) else 1

    @property
    def teams(self) -> tuple[int, ...]:
        return 1, 1, self.softmax_teams, self.value_teams

    def value_need(self, batch: int) -> int:
        """A value warp's registers. A wgmma cannot use the last two."""
        blocks = -(-self.heads.value_size // (16 * TEAM_WARPS * self.value_teams))
        operands = 8 * batch if self.wgmma else self.keys * self.rows // 64
        return blocks * self.rows // 2 + operands + OTHER_REGISTERS + 2

    def registers(self, score_batch: int, value_batch: int) -> list[int] | None:
        """Of the loader, score, softmax and value warps, if they fit."""
        fragments = self.rows // 8
        own = -(-fragments // self.key_parts)
        score = 8 * score_batch if self.wgmma else 2 * self.key_steps * fragments
        score += 4 * fragments + OTHER_REGISTERS + 4 * own * (not self.softmax_teams)
        exact = LOADER_REGISTERS, score, 8 * own + 36, self.value_need(value_batch)
        needs = [_up(n + more * (value_batch > 1), 8) for n, more in zip(exact, SLACK, strict=True)]
        at_launch = ALL_REGISTERS // sum(self.teams) // 8 * 8
        if not self.target.has_tma:
            return [at_launch] * 4 if max(needs) <= at_launch else None
        spare = sum((at_launch - n) * teams for n, teams in zip(needs, self.teams, strict=True))
        if spare < 0 or max(needs) > MOST_REGISTERS:
            return None
        for i in 0, 1, 2, 3, 3, 3, 3, 1, 2, 1:  # the value warps use theirs to read ahead
            if spare >= 8 * self.teams[i] and needs[i] < MOST_REGISTERS:
                needs[i], spare = needs[i] + 8, spare - 8 * self.teams[i]
        return needs

    def times(self) -> tuple[float, float]:
        """`Tiling.time` and `Tiling.split_time`."""
        heads, rows = self.heads, self.rows
        widened = (heads.key_size * (not self.float8_mma) + heads.value_size) * (
            heads.cache_bytes == 1
        )
        amounts = 1, rows, rows * self.keys / 1000, widened / 1000
        time = sum(a * b for a, b in zip(amounts, TILE_TIMES[self.wgmma], strict=True))
        return time, SPLIT_TIME + OUTPUT_TIME * rows * heads.value_size / 1000

    def own_bytes(self, handovers: int) -> int:
        """`Shared` and the queries, which the kernel checks."""
        handover = _up(self.rows * (2 * self.keys + 4) + 4, PANEL_BYTES)
        row = _up(32 * self.key_steps, PANEL_BYTES) * self.wgmma + 4 * (1 + self.keys // 16)
        row += 256 * (self.softmax_teams or self.key_parts > 1)
        return handovers * handover + self.rows * row + BARRIER_BYTES


def _tiling(layout: _Layout) -> Tiling | None:
    heads, target, wgmma, rows = layout
    batches = ((4, 2), (4, 1), (2, 1)) if wgmma else ((1, 1),)
    fitting = ((each, found) for each in batches if (found := layout.registers(*each)))
    (score_batch, value_batch), registers = next(fitting, ((0, 0), []))

    handovers = 1 if layout.softmax_teams else 2
    own_bytes = layout.own_bytes(handovers)
    row_bytes = max(heads.key_size, heads.value_size) * heads.cache_bytes
    stage_bytes = layout.keys * _up(row_bytes, PANEL_BYTES)
    stages = (target.shared_bytes - RESERVED_SHARED_BYTES - own_bytes) // stage_bytes
    stages = min(stages if heads.values_in_keys else stages // 2 * 2, MOST_STAGES)
    if not registers or stages < LEAST_STAGES:
        return None

    spare_blocks = (registers[3] - layout.value_need(value_batch)) // (2 * heads.cache_bytes)
    value_ahead = 2 * (value_batch - 1) if wgmma else 1 + spare_blocks
    threads = sum(layout.teams) * TEAM_WARPS * WARP_THREADS
    shared_bytes = own_bytes + stages * stage_bytes
    defines = tile_defines(
        heads,
        threads,
        rows,
        layout.keys,
        **loader_defines(heads, TEAM_WARPS, stages, target.has_tma),
        WGMMA=int(wgmma),
        FLOAT8_MMA=int(layout.float8_mma),
        SOFTMAX_WARPS=TEAM_WARPS * layout.softmax_teams,
        VALUE_WARPS=TEAM_WARPS * layout.value_teams,
        HANDOVERS=handovers,
        LOADER_REGISTERS=registers[0],
        SCORE_REGISTERS=registers[1],
        SOFTMAX_REGISTERS=registers[2],
        VALUE_REGISTERS=registers[3],
        SCORE_BATCH=score_batch,
        VALUE_BATCH=value_batch,
        VALUE_AHEAD=value_ahead,
        SHARED_BYTES=shared_bytes,
    )
    architecture = f"sm_{target.capability}a" if target.has_tma else ""
    kernel = Kernel("attention/transposed", defines, shared_bytes, architecture, pdl=True)
    return Tiling(kernel, threads, rows, layout.keys, target.sm_count, *layout.times())


@functools.cache
def transposed_tilings(heads: Heads, target: DeviceProperties, wgmma: bool) -> list[Tiling]:
    if not heads.has_whole_blocks:
        return []
    layouts = (_Layout(heads, target, wgmma, rows) for rows in range(8, MOST_ROWS + 1, 8))
    return [tiling for layout in layouts if (tiling := _tiling(layout))]
