"""A kernel that takes no tree mask, timed in two ways: as a bound, and in an exact cascade.

The cascade runs it over the prefix. One small Triton kernel then carries the online softmax on
over the tree's keys, which leaves no merge to do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers.attention import (
    Measure,
    NotApplicableError,
    PeerInputs,
    Prepared,
    fastest_timer,
    input_sets,
)
from benchmarks.torch_timing import trial_microseconds
from kdtr.bench.timing import Timer
from kdtr.bench.workload import Benchmark

Unmasked = Callable[[PeerInputs, int], Callable[[], tuple[Tensor, Tensor]]]
"""Plans attention to the keys before a position. The call gives [B, N, H, size] and [B, N, H]."""


class Tile(NamedTuple):
    rows: int
    keys: int
    values: int  # channels, at most
    warps: int


TAIL_TILES = Tile(16, 64, 512, 4), Tile(32, 32, 512, 4), Tile(64, 32, 512, 4)


@triton.jit
def _products(q_rows, key_columns, FIRST: tl.constexpr, END: tl.constexpr):
    """Triton takes only powers of two, so a head of 96, 192 or 576 is scored in two parts."""
    part = tl.arange(FIRST, END)
    return tl.dot(tl.load(q_rows + part[None, :]), tl.load(key_columns + part[:, None]))


@triton.jit(
    do_not_specialize=["prefix", "nodes", "heads", "group", "pages", "lse_b", "lse_n", "lse_h"]
)
def _tail(
    q, keys, values, page_table, visibility, output, lse,
    scale, prefix, nodes, heads, group, pages, lse_b, lse_n, lse_h,
    PAGE: tl.constexpr, C: tl.constexpr, V: tl.constexpr, V_STRIDE: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS of the rows that share a KV head, and updates `output` in place."""
    kv_heads = heads // group
    kv_head, request = tl.program_id(2) % kv_heads, tl.program_id(2) // kv_heads
    end = tl.minimum((tl.program_id(0) + 1) * ROWS, nodes * group)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = (row < end)[:, None]
    row = tl.minimum(row, end - 1)
    node, head = row // group, kv_head * group + row % group
    q_row = ((request * nodes + node) * heads + head)[:, None]
    mask_row = ((request * nodes + node) * tl.cdiv(nodes, 32))[:, None]
    channel = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]

    # The prefix enters as one key, whose score is its lse and whose value is its output.
    row_max = tl.load(lse + request * lse_b + node * lse_n + head * lse_h)
    row_sum = tl.full([ROWS], 1.0, tl.float32)
    total = tl.load(output + q_row * V + channel, channel < V).to(tl.float32)

    seen_nodes = (end - 1) // group + 1  # no node sees a later one
    for start in range(0, seen_nodes, KEYS):
        key = start + tl.arange(0, KEYS)
        exists = (key < seen_nodes)[None, :]
        key = tl.minimum(key, seen_nodes - 1)
        page = tl.load(page_table + request * pages + (prefix + key) // PAGE)
        slot = (page * PAGE + (prefix + key) % PAGE) * kv_heads + kv_head
        scores = _products(q + q_row * C, keys + slot[None, :] * C, 0, CHUNK)
        if CHUNK < C:
            scores += _products(q + q_row * C, keys + slot[None, :] * C, CHUNK, C)
        bits = tl.load(visibility + mask_row + key[None, :] // 32) >> (key[None, :] % 32)
        scores = tl.where(exists & ((bits & 1) != 0), scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, weights = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        value = tl.load(values + slot[:, None] * V_STRIDE + channel, channel < V)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    tl.store(output + q_row * V + channel, total / row_sum[:, None], real & (channel < V))


def _cascade(inputs: PeerInputs, kernel: Unmasked, tile: Tile) -> Prepared:
    over_prefix = kernel(inputs, inputs.prefix)
    table, group = inputs.arguments["page_table"], inputs.heads // inputs.kv_heads
    channels = min(tile.values, triton.next_power_of_2(inputs.value_size))
    tiles = triton.cdiv(inputs.nodes * group, tile.rows), triton.cdiv(inputs.value_size, channels)
    grid = *tiles, inputs.batch * inputs.kv_heads

    def call() -> Tensor:
        output, lse = over_prefix()
        _tail[grid](
            *(inputs.q, inputs.keys, inputs.values, table, inputs.arguments["visibility"]),
            *(output, lse, inputs.scale, inputs.prefix, inputs.nodes, inputs.heads, group),
            *(table.shape[1], *lse.stride()),
            PAGE=inputs.page_size,
            C=inputs.key_size,
            V=inputs.value_size,
            V_STRIDE=inputs.values.stride(1) // inputs.kv_heads,
            VALUES=channels,
            CHUNK=triton.next_power_of_2(inputs.key_size + 1) // 2,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=1,
        )
        return output

    return Prepared(call, lambda output: output)


def _unmasked(inputs: PeerInputs, kernel: Unmasked) -> Prepared:
    return Prepared(kernel(inputs, inputs.end), lambda result: result[0])


def bound_and_cascade(
    name: str, settings: Callable[[PeerInputs], Sequence[Unmasked]]
) -> dict[str, Measure]:
    """Two peers, each at the fastest of the kernel's `settings` for the shape."""

    def bound(benchmark: Benchmark) -> Timer:
        kernels = settings(input_sets(benchmark)[0])
        ways = (partial(_unmasked, kernel=kernel) for kernel in kernels)
        return fastest_timer(benchmark, ways, masked=False)

    def cascade(benchmark: Benchmark) -> Timer:
        sets = input_sets(benchmark)
        # A window masks the prefix too, and the fp8 kernels round the queries.
        if sets[0].window or sets[0].is_fp8:
            raise NotApplicableError
        kernel = min(
            settings(sets[0]),
            key=lambda kernel: trial_microseconds([kernel(each, each.prefix) for each in sets]),
        )
        ways = (partial(_cascade, kernel=kernel, tile=tile) for tile in TAIL_TILES)
        return fastest_timer(benchmark, ways, masked=True)

    return {f"{name}, no mask": bound, f"{name} cascade": cascade}
