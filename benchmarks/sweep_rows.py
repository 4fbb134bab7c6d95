"""What `sweep` times. Each part yields a model's name and a workload."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np

from benchmarks import families
from kdtr.bench import attention, logits, recurrent, sample, tree
from kdtr.bench.cache import KEPT
from kdtr.bench.data import cold_copies
from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.fixtures.attention.params import AttentionParams
from kdtr.fixtures.cache.params import Request, listed
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.steps import build
from kdtr.gpu.runtime.device import load_cupy
from kdtr.spec.step import RECURRENT_COMMITS

Rows = Iterator[tuple[str, Workload]]

RANKS = 1, 8
# Batch, nodes and prefix. A batch of 8 fills the SMs evenly, which hides what 11 shows.
SIZES = (1, 17, 4096), (11, 9, 6000), (8, 64, 8192)
LAYERS = 8  # of a commit or a compaction, which are quick to check. A step has all of a model's
PAGE_SIZE, STEP_PAGES, STEP_TOKENS = 16, 6, 1 << 14
MASKS = (1, 33, 100_000, None), (4, 17, 1000, None), (8, 33, 8192, 1024)  # and a window
ENTRY_BITS = {"sglang_full_mask": 8, "flashinfer_mask": 1, "transformers_inputs": 32}

MLA = {"batch": 4, "nodes": 33, "heads": 8, "prefix": 8192}
GQA = {"batch": 2, "nodes": 65, "prefix": 8192}
COMMON = {
    "nodes": (5, 9, 17, 24, 32, 33, 40, 48, 64, 65, 96, 129, 257),
    "prefix": (256, 1000, 3000, 8192, 20000),
    "page_size": (1, 16, 64),
    "ragged": (False, True),
}
SERIES = [
    *((attention.mla, MLA, axis, values) for axis, values in COMMON.items()),
    (attention.mla, MLA, "heads", (1, 4, 8, 12, 16, 32, 64, 128)),
    *((attention.gqa, GQA, axis, values) for axis, values in COMMON.items()),
]


def _shards(table):
    for (model, whole), ranks, size in product(table.items(), RANKS, SIZES):
        if layer := whole.shard(ranks):
            yield f"{model} / {ranks}", layer, size


def attention_rows() -> Rows:
    for name, layer, (batch, nodes, prefix) in _shards(families.ATTENTION):
        heads, kv_heads, size, v_dim = layer[:4]
        op = "verify_attn_gqa" if kv_heads else "verify_attn_mla"
        sizes = {"C": size, "values": v_dim or None, "prefix": prefix}
        params = AttentionParams(op, batch, nodes, heads, kv_heads or 1, **sizes)
        shape = {"prefix": prefix, "heads": f"{heads}/{kv_heads or 1} of {size}"}
        options = {"window": layer.window, "softcap": layer.softcap, "sinks": layer.sinks}
        yield name, attention._workload(params, shape, **options)


def _recurrent(op: str, layer: families.Recurrent, batch: int, nodes: int, layers: int) -> Workload:
    key_heads, heads, key_size, value_size, channel_g = layer
    if op.endswith("conv"):
        channels = 2 * key_heads * key_size + heads * value_size
        return recurrent.workload(
            op, batch, nodes, f"{channels} channels", C=channels, layers=layers
        )
    name = f"{heads}/{key_heads} of {key_size}/{value_size}" + " with channel_g" * bool(channel_g)
    sizes = {"H": key_heads, "group": heads // key_heads, "CK": key_size, "CV": value_size}
    whole = recurrent.workload(op, batch, nodes, name, **sizes, channel_g=channel_g, layers=layers)

    def last_head(arrays: Arrays) -> Arrays:
        axes = dict.fromkeys(("q", "k", "v", "g", "beta", "channel_g", "output"), 2) | {"state": 1}
        return {
            name: a.take([-1], axes[name] + op.startswith("commit")) if name in axes else a
            for name, a in whole.sample(arrays).items()
        }

    return replace(whole, sample=last_head)


def recurrent_rows() -> Rows:
    for name, layer, (batch, nodes, _) in _shards(families.RECURRENT):
        for op in "verify_conv", "verify_delta_rule":
            yield name, _recurrent(op, layer, batch, nodes, LAYERS)
        for op in "commit_conv", "commit_delta_rule":
            yield name, _recurrent(op, layer, batch, recurrent.COMMIT_NODES, LAYERS)


def logits_rows() -> Rows:
    for (model, size), (batch, nodes, _) in product(families.VOCABULARIES.items(), SIZES):
        for ranks in RANKS:
            yield f"{model} / {ranks}", logits.draft(batch, nodes - 1, "real", size // ranks)
        yield f"{model} / 1", logits.target((batch, nodes, size))
    yield from (("", each) for each in logits.LARGE_TOP_K)


def tree_rows() -> Rows:
    """No model's sizes bear on the trees, so each op has its first workload."""
    firsts = {each.op: each for each in reversed(tree.WORKLOADS + sample.WORKLOADS)}
    yield from (("", each) for each in firsts.values())


def _compactions(batch: int, nodes: int, row: tuple[int, ...]) -> Iterator[Arguments]:
    requests = [Request(60, tuple(range(0, nodes, 2))[:KEPT])] * batch
    return cold_copies(listed(requests, nodes, PAGE_SIZE, row, LAYERS).inputs(Rng(0)))


def _compaction_bytes(batch: int, tensors: int, row: tuple[int, ...]) -> int:
    return 2 * 2 * batch * tensors * (KEPT - 1) * math.prod(row)


def cache_rows() -> Rows:
    for name, layer, (batch, nodes, _) in _shards(families.ATTENTION):
        row = (math.prod(layer.cache_row),)
        shape = {"batch": batch, "tensors": LAYERS, "row": row[0], "kept": KEPT}
        make, moved = (
            partial(_compactions, batch, nodes, row),
            _compaction_bytes(batch, LAYERS, row),
        )
        yield name, Workload("kv_compact", shape, make, bytes_moved=moved)


def _step(shape: dict[str, int], row: tuple[int, ...], commits: list[Workload]) -> list[Arguments]:
    batch, vocabulary = shape["batch"], shape["vocabulary"]
    pages = np.arange(STEP_TOKENS // PAGE_SIZE) % STEP_PAGES
    arguments = upload(
        {
            "page_table": np.int32(pages + STEP_PAGES * np.arange(batch)[:, None]),
            "prefix_len": np.zeros(batch, np.int32),
            "root_token": np.zeros(batch, np.int32),
            "max_commit": np.full(batch, KEPT, np.int32),
            "draft_logits": logits.real_rows(batch, logits.DEPTH, vocabulary),
        }
    )
    cache = load_cupy().zeros((shape["tensors"], batch * STEP_PAGES, PAGE_SIZE, *row), "uint16")
    for commit, names in zip(commits, RECURRENT_COMMITS.values(), strict=False):
        names = names | {"state_slots": "state_slots"}
        arguments |= {names[n]: a for n, a in next(iter(commit.make())).items() if n in names}
    sizes = {"depth": logits.DEPTH, "budget": shape["nodes"] - 1, "vocabulary": vocabulary}
    return [arguments | sizes | {"cache": cache}]


def step_rows() -> Rows:
    """The roofline leaves out the cache's rows, since the accepted path decides how many move."""
    for (model, sizes), ranks, (batch, *_) in product(families.STEPS.items(), RANKS, SIZES):
        (vocabulary, tensors, layers), nodes = sizes, recurrent.COMMIT_NODES
        row = families.ATTENTION[model].shard(ranks).cache_row
        commits = [
            _recurrent(spec.name, families.RECURRENT[model].shard(ranks), batch, nodes, layers)
            for spec in RECURRENT_COMMITS
            if layers
        ]
        shape = {"batch": batch, "nodes": nodes, "vocabulary": vocabulary, "tensors": tensors}
        shape["row"] = math.prod(row)
        moved = 2 * batch * (logits.DEPTH + nodes) * vocabulary + sum(
            c.bytes_moved for c in commits
        )
        make = partial(_step, shape, row, commits)
        yield f"{model} / {ranks}", Workload("DecodeStep", shape, make, bytes_moved=moved)


def _mask(batch: int, nodes: int, prefix: int, window: int | None) -> list[Arguments]:
    trees = SimpleNamespace(**upload(vars(build(tree.real_batch(0, batch, nodes - 1)))))
    lengths = upload({"prefix_len": np.full(batch, prefix, np.int32)})
    return [{"tree": trees, **lengths, "max_prefix": prefix, "window": window}]


def mask_rows() -> Rows:
    for (op, bits), sizes in product(ENTRY_BITS.items(), MASKS):
        batch, nodes, prefix, _ = sizes
        names = "batch", "nodes", "prefix", "window"
        shape = {name: size for name, size in zip(names, sizes, strict=True) if size}
        moved = batch * nodes * (prefix + nodes) * bits // 8
        yield "", Workload(op, shape, partial(_mask, *sizes), bytes_moved=moved)


def series_rows() -> Rows:
    """Each changes one axis of a base shape, and has that axis in place of a model's name."""
    for make, base, axis, values in SERIES:
        yield from ((axis, make(**base | {axis: value})) for value in values)


PARTS = {
    "masks": mask_rows,
    "logits": logits_rows,
    "recurrent": recurrent_rows,
    "steps": step_rows,
    "trees": tree_rows,
    "attention": attention_rows,
    "cache": cache_rows,
    "series": series_rows,
}
