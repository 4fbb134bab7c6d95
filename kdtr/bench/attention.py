"""Workloads of the attention ops: real trees, random values, shuffled pages."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kdtr.bench.data import cold_copies, device_normal, normal
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.attention.inputs.fills import plain
from kdtr.fixtures.attention.params import AttentionParams
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.steps import build

# The nodes' values are scaled up, or a wrong mask would not show among thousands of keys.
TREE_VALUE_SCALE = 64
FP8_SCALE = 8  # keeps the stored numbers within e4m3's range
GQA_HEADS = 32, 8, 128, 128  # of queries and of keys, and the sizes of keys and of values


def mla(batch: int, nodes: int, heads: int, prefix: int, **variant: Any) -> Workload:
    params = AttentionParams("verify_attn_mla", batch, nodes, heads, C=576, prefix=prefix)
    return _workload(params, {"heads": heads, "prefix": prefix}, **variant)


def gqa(
    batch: int, nodes: int, prefix: int, heads: tuple[int, ...] = GQA_HEADS, **variant: Any
) -> Workload:
    query, kv, size, v_dim = heads
    params = AttentionParams("verify_attn_gqa", batch, nodes, query, kv, size, prefix=prefix)
    name = f"{query}/{kv} of {size}" + f"/{v_dim}" * (v_dim != size)
    shape = {"prefix": prefix} | ({} if heads == GQA_HEADS else {"heads": name})
    return _workload(replace(params, values=None if v_dim == size else v_dim), shape, **variant)


def _workload(params: AttentionParams, shape: dict[str, Any], **variant: Any) -> Workload:
    """`variant` holds other parameters, `ragged`, and "fp8" for a `cache` or `q` of e4m3fn."""
    variant = {name: value for name, value in variant.items() if value is not None}
    shape = {"batch": params.B, "nodes": params.N} | shape | variant
    if "cache" in variant:
        variant |= {"cache": "float8_e4m3fn", "scales": (FP8_SCALE, FP8_SCALE)}
    ragged, fp8_q = variant.pop("ragged", False), bool(variant.pop("q", None))
    p = replace(params, **{"page_size": 64, "scale": params.C**-0.5, "fill": plain} | variant)
    keys, size = p.B * (min(p.prefix, p.window or p.prefix) + p.N), p.C + p.v_dim
    row = (p.C if p.is_mla else p.H_kv * size) * (1 if p.cache else 2)
    return Workload(
        p.op,
        shape,
        partial(_argument_sets, p, ragged, fp8_q),
        operations=keys * p.N * p.H * size * (1 if fp8_q else 2),  # fp8 has twice the rate
        bytes_moved=keys * row + 2 * p.B * p.N * p.H * size,
        sample=_sample,
    )


def _argument_sets(p: AttentionParams, ragged: bool, fp8_q: bool) -> Iterable[Arguments]:
    """A ragged batch has the same total length, spread from almost nothing to almost twice."""
    inputs = replace(p, B=1, N=1, prefix=0).inputs(Rng(0))  # for its scalars and options
    shares = (2 * np.arange(p.B) + 1) / p.B if ragged else np.ones(p.B)
    inputs["prefix_len"] = prefix_len = (p.prefix * shares).astype(np.int32)
    counts = -(-(prefix_len + p.N) // p.page_size)
    inputs["page_table"] = table = np.zeros((p.B, counts.max()), np.int32)
    used = np.arange(counts.max()) < counts[:, None]
    table[used] = np.random.default_rng(0).permutation(counts.sum())
    trees = build(real_batch(0, p.B, p.N - 1))
    inputs |= {"visibility": trees.visibility, "num_nodes": trees.num_nodes}
    inputs["q"] = normal((p.B, p.N, p.H, p.C), 1)
    gains: dict[str, Any] = {"k_cache": 1, "v_cache": TREE_VALUE_SCALE}
    if p.is_mla:  # values are keys too, so they are scaled up only where the queries are 0
        inputs["q"][..., :8] = 0
        gains = {"kv_cache": np.where(np.arange(p.C) < 8, 8 * TREE_VALUE_SCALE, 1)}
    if fp8_q:
        inputs |= {"q": inputs["q"].astype(p.cache), "q_scale": np.ones((), np.float32)}
    entries, slots = np.divmod(prefix_len[:, None] + np.arange(p.N), p.page_size)
    nodes = np.take_along_axis(table, entries, 1), slots
    stored = (p.cache, FP8_SCALE) if p.cache else (p.dtype, 1)
    for seed, (name, gain) in enumerate(gains.items(), 2):
        shape = int(counts.sum()), *inputs[name].shape[1:]
        inputs[name] = device_normal(shape, seed, *stored, nodes, gain)
    return cold_copies(inputs)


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
    ((24, 4, 256, 256), None),  # Qwen3.5
    ((64, 8, 64, 64), None),  # gpt-oss
    ((64, 8, 64, 64), 128),
    ((32, 32, 96, 96), None),
    ((32, 8, 192, 128), None),
    ((32, 4, 512, 512), None),
]
MISTRAL_4 = AttentionParams("verify_attn_mla", 2, 24, 32, C=320, values=256, prefix=6000)
OTHER_SHAPES = (1, 33, 4096), (8, 33, 8192)

TYPES: tuple[dict[str, Any], ...] = {}, {"cache": "fp8"}, {"cache": "fp8", "q": "fp8"}

WORKLOADS = [
    *(mla(*shape, **types) for types in TYPES for shape in MLA_SHAPES),
    *(gqa(*shape, **types) for types in TYPES for shape in GQA_SHAPES),
    *(gqa(*shape, heads, window=window) for heads, window in OTHER_HEADS for shape in OTHER_SHAPES),
    # One of eight ranks of Kimi K2 in SGLang, whose pages hold one token.
    *(mla(16, nodes, 8, 20_000, page_size=1) for nodes in (5, 8, 9, 12, 16, 17)),
    *(mla(1, 9, 8, 150_000, page_size=1, **types) for types in TYPES),
    *(gqa(1, 23, 70_000, (16, 2, 256, 256), **types) for types in TYPES),
    _workload(MISTRAL_4, {"heads": "32 of 320/256", "prefix": MISTRAL_4.prefix}),
]
