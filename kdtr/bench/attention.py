"""Workloads of the attention ops: bfloat16 queries, real trees, random values, shuffled pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kdtr.bench.data import cold_copies, device_normal, normal
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.tree.inputs.steps import build

MLA_KEY, MLA_VALUE = 576, 512
PAGE_SIZE = 64

# The nodes' values are scaled up, or a wrong mask would not show among thousands of keys.
TREE_VALUE_SCALE = 64

# A cache's stored numbers are multiplied by its scale, which keeps them within e4m3's range.
CACHE_TYPES = {"bfloat16": ("bfloat16", 1), "fp8": ("float8_e4m3fn", 8)}


class Heads(NamedTuple):
    query: int
    kv: int
    key_size: int
    value_size: int

    def __str__(self) -> str:
        sizes = dict.fromkeys(map(str, (self.key_size, self.value_size)))
        return f"{self.query}/{self.kv} of {'/'.join(sizes)}"


GQA_HEADS = Heads(32, 8, 128, 128)


def mla(
    batch: int, nodes: int, heads: int, prefix: int, cache: str = "bfloat16", **layout: Any
) -> Workload:
    keys = batch * (prefix + nodes)
    rows = batch * nodes * heads
    return Workload(
        "verify_attn_mla",
        {"batch": batch, "nodes": nodes, "heads": heads, "prefix": prefix}
        | _variant(cache=cache, **layout),
        partial(_mla_argument_sets, batch, nodes, heads, prefix, cache, **layout),
        operations=2 * keys * nodes * heads * (MLA_KEY + MLA_VALUE),
        bytes_moved=_itemsize(cache) * keys * MLA_KEY + 2 * rows * (MLA_KEY + MLA_VALUE),
        sample=_sample,
    )


def gqa(
    batch: int,
    nodes: int,
    prefix: int,
    heads: Heads = GQA_HEADS,
    window: int | None = None,
    cache: str = "bfloat16",
    **layout: Any,
) -> Workload:
    keys = batch * (min(prefix, window or prefix) + nodes)
    size = heads.key_size + heads.value_size
    return Workload(
        "verify_attn_gqa",
        {"batch": batch, "nodes": nodes, "prefix": prefix}
        | _variant(heads=str(heads), window=window, cache=cache, **layout),
        partial(_gqa_argument_sets, batch, nodes, prefix, heads, window, cache, **layout),
        operations=2 * keys * nodes * heads.query * size,
        bytes_moved=size * (_itemsize(cache) * keys * heads.kv + 2 * batch * nodes * heads.query),
        sample=_sample,
    )


def _variant(**choices: Any) -> dict[str, Any]:
    """The choices that a shape names: those that are not the usual ones."""
    usual = str(GQA_HEADS), "bfloat16", None
    return {name: value for name, value in choices.items() if value not in usual}


def _itemsize(cache: str) -> int:
    return np.dtype(CACHE_TYPES[cache][0]).itemsize


def _paging(
    batch: int, nodes: int, prefix: int, page_size: int = PAGE_SIZE, ragged: bool = False
) -> tuple[Arrays, Sequence[int], tuple[NDArray[Any], NDArray[Any]]]:
    """The integer arguments, the cache's first two axes, and the pages and slots of the nodes.

    A ragged batch has the same total length, spread evenly from almost nothing to almost twice.
    """
    shares = (2 * np.arange(batch) + 1) / batch if ragged else np.ones(batch)
    prefix_len = (prefix * shares).astype(np.int32)
    counts = -(-(prefix_len + nodes) // page_size)
    page_table = np.zeros((batch, counts.max()), np.int32)
    used = np.arange(counts.max()) < counts[:, None]
    page_table[used] = np.random.default_rng(0).permutation(counts.sum())
    trees = build(real_batch(0, batch, nodes - 1))
    inputs = {
        "page_table": page_table,
        "prefix_len": prefix_len,
        "visibility": trees.visibility,
        "num_nodes": trees.num_nodes,
    }
    pages, slots = np.divmod(prefix_len[:, None] + np.arange(nodes), page_size)
    return inputs, (int(counts.sum()), page_size), (np.take_along_axis(page_table, pages, 1), slots)


def _scalars(key_size: int, cache: str) -> Arrays:
    factor = CACHE_TYPES[cache][1]
    scales = {} if factor == 1 else {"k_scale": factor, "v_scale": factor}
    scales["scale"] = key_size**-0.5
    return {name: np.array(value, np.float32) for name, value in scales.items()}


def _mla_argument_sets(
    batch: int, nodes: int, heads: int, prefix: int, cache: str, **layout: Any
) -> list[Arguments]:
    inputs, pages, tree = _paging(batch, nodes, prefix, **layout)
    # The nodes' rows are keys too, so they are scaled up only in channels that the queries ignore.
    q, gains = normal((batch, nodes, heads, MLA_KEY), 1), np.ones(MLA_KEY, np.float32)
    q[..., :8], gains[:8] = 0, 8 * TREE_VALUE_SCALE
    inputs["kv_cache"] = device_normal((*pages, MLA_KEY), 2, *CACHE_TYPES[cache], tree, gains)
    inputs["v_dim"] = np.array(MLA_VALUE, np.int32)
    return cold_copies({"q": q, **inputs, **_scalars(MLA_KEY, cache)})


def _gqa_argument_sets(
    batch: int, nodes: int, prefix: int, heads: Heads, window: int | None, cache: str, **layout: Any
) -> list[Arguments]:
    inputs, pages, tree = _paging(batch, nodes, prefix, **layout)
    q = normal((batch, nodes, heads.query, heads.key_size), 1)
    for name, size, seed, gain in (
        ("k_cache", heads.key_size, 2, 1),
        ("v_cache", heads.value_size, 3, TREE_VALUE_SCALE),
    ):
        shape = (*pages, heads.kv, size)
        inputs[name] = device_normal(shape, seed, *CACHE_TYPES[cache], tree, gain)
    if window:
        inputs["window"] = np.array(window, np.int32)
    if heads.value_size != heads.key_size:
        inputs["v_dim"] = np.array(heads.value_size, np.int32)
    return cold_copies({"q": q, **inputs, **_scalars(heads.key_size, cache)})


def _sample(arrays: Arrays) -> Arrays:
    """The last head of the last request. The reference would take minutes over all of them."""
    last = slice(-1, None)
    cuts: dict[str, tuple[slice, ...]] = {
        **dict.fromkeys(("q", "output", "lse"), (last, slice(None), last)),
        **dict.fromkeys(("k_cache", "v_cache"), (slice(None), slice(None), last)),
        **dict.fromkeys(("page_table", "prefix_len", "visibility", "num_nodes"), (last,)),
    }
    return {name: value[cuts[name]] if name in cuts else value for name, value in arrays.items()}


MLA_SHAPES = [
    (1, 33, 8, 4096),
    (1, 65, 8, 32768),
    (8, 33, 8, 8192),
    (8, 65, 16, 8192),
    (1, 65, 64, 16384),
    (32, 17, 16, 4096),
    (1, 32, 8, 4096),
    (8, 64, 16, 8192),
    (32, 16, 16, 4096),
]
GQA_SHAPES = [
    (1, 65, 4096),
    (1, 257, 4096),
    (8, 65, 8192),
    (1, 65, 32768),
    (1, 64, 4096),
    (8, 64, 8192),
    (32, 16, 4096),
    (1, 32, 1024),
]
OTHER_HEADS = [  # each with its window
    (Heads(24, 4, 256, 256), None),  # Qwen3.5
    (Heads(64, 8, 64, 64), None),  # gpt-oss
    (Heads(64, 8, 64, 64), 128),
    (Heads(32, 32, 96, 96), None),
    (Heads(32, 8, 192, 128), None),
    (Heads(32, 4, 512, 512), None),
]

WORKLOADS = [
    *(mla(*shape, cache=cache) for cache in CACHE_TYPES for shape in MLA_SHAPES),
    *(gqa(*shape, cache=cache) for cache in CACHE_TYPES for shape in GQA_SHAPES),
    *(gqa(*shape, *heads) for heads in OTHER_HEADS for shape in ((1, 33, 4096), (8, 33, 8192))),
]
