"""Workloads of the attention ops: bfloat16, real trees, random values, shuffled pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.tree.inputs.steps import build

MLA_KEY, MLA_VALUE = 576, 512
GQA_HEADS, GQA_KV_HEADS, GQA_SIZE = 32, 8, 128
PAGE_SIZE = 64

# The nodes' values are scaled up, or a wrong mask would not show among thousands of keys.
TREE_VALUE_SCALE = 64


def mla(batch: int, nodes: int, heads: int, prefix: int, **layout: Any) -> Workload:
    keys = batch * (prefix + nodes)
    rows = batch * nodes * heads
    return Workload(
        "verify_attn_mla",
        {"batch": batch, "nodes": nodes, "heads": heads, "prefix": prefix, **layout},
        partial(_mla_argument_sets, batch, nodes, heads, prefix, **layout),
        operations=2 * keys * nodes * heads * (MLA_KEY + MLA_VALUE),
        bytes_moved=2 * (keys * MLA_KEY + rows * (MLA_KEY + MLA_VALUE)),
        sample=_sample,
    )


def gqa(batch: int, nodes: int, prefix: int, **layout: Any) -> Workload:
    keys = batch * (prefix + nodes)
    return Workload(
        "verify_attn_gqa",
        {"batch": batch, "nodes": nodes, "prefix": prefix, **layout},
        partial(_gqa_argument_sets, batch, nodes, prefix, **layout),
        operations=4 * keys * nodes * GQA_HEADS * GQA_SIZE,
        bytes_moved=4 * GQA_SIZE * (keys * GQA_KV_HEADS + batch * nodes * GQA_HEADS),
        sample=_sample,
    )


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
    return inputs, (counts.sum(), page_size), (np.take_along_axis(page_table, pages, 1), slots)


def _mla_argument_sets(
    batch: int, nodes: int, heads: int, prefix: int, **layout: Any
) -> list[Arguments]:
    inputs, pages, tree = _paging(batch, nodes, prefix, **layout)
    q, cache = normal((batch, nodes, heads, MLA_KEY), 1), normal((*pages, MLA_KEY), 2)
    # These rows are keys too, so they are scaled up only in channels that the queries ignore.
    q[..., :8] = 0
    cache[(*tree, slice(8))] *= ml_dtypes.bfloat16(8 * TREE_VALUE_SCALE)
    scalars = {"scale": np.array(MLA_KEY**-0.5, np.float32), "v_dim": np.array(MLA_VALUE, np.int32)}
    return cold_copies({"q": q, "kv_cache": cache, **inputs, **scalars})


def _gqa_argument_sets(batch: int, nodes: int, prefix: int, **layout: Any) -> list[Arguments]:
    inputs, pages, tree = _paging(batch, nodes, prefix, **layout)
    q = normal((batch, nodes, GQA_HEADS, GQA_SIZE), 1)
    keys, values = (normal((*pages, GQA_KV_HEADS, GQA_SIZE), seed) for seed in (2, 3))
    values[tree] *= ml_dtypes.bfloat16(TREE_VALUE_SCALE)
    scale = np.array(GQA_SIZE**-0.5, np.float32)
    return cold_copies({"q": q, "k_cache": keys, "v_cache": values, **inputs, "scale": scale})


def _sample(arrays: Arrays) -> Arrays:
    """The last head of the last request. The reference would take minutes over all of them."""
    last = slice(-1, None)
    cuts: dict[str, tuple[slice, ...]] = {
        **dict.fromkeys(("q", "output", "lse"), (last, slice(None), last)),
        **dict.fromkeys(("k_cache", "v_cache"), (slice(None), slice(None), last)),
        **dict.fromkeys(("page_table", "prefix_len", "visibility", "num_nodes"), (last,)),
    }
    return {name: value[cuts[name]] if name in cuts else value for name, value in arrays.items()}


WORKLOADS = [
    mla(1, 33, 8, 4096),
    mla(1, 65, 8, 32768),
    mla(8, 33, 8, 8192),
    mla(8, 65, 16, 8192),
    mla(1, 65, 64, 16384),
    mla(32, 17, 16, 4096),
    gqa(1, 65, 4096),
    gqa(1, 257, 4096),
    gqa(8, 65, 8192),
    gqa(1, 65, 32768),
]
