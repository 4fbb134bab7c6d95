"""Workloads of the recurrent ops: Qwen3.5-27B's layers in bfloat16 and others, on real trees."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kdtr.bench.data import cold_copies
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.recurrent.params import RecurrentParams
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.tree.inputs.steps import build
from kdtr.gpu.runtime.device import load_cupy

KEY_HEADS, HEADS, HEAD_SIZE, TAPS, LAYERS = 16, 48, 128, 4, 48
CHANNELS = (2 * KEY_HEADS + HEADS) * HEAD_SIZE
# How other layers differ.
OTHER_LAYERS: dict[str, dict[str, Any]] = {
    "32 heads": {"group": 2},
    "Kimi Linear": {"H": 32, "group": 1, "channel_g": True},
    "OLMo Hybrid": {"H": 30, "group": 1, "CK": 96, "CV": 192},
    "bfloat16 state": {"state_bfloat16": True},
}

# Batches and nodes.
CONV_SHAPES = (1, 17), (1, 33), (1, 65), (8, 17), (8, 33), (32, 17), (32, 33)
DELTA_SHAPES = sorted({*CONV_SHAPES, (1, 129), (8, 65)})
COMMIT_BATCHES, COMMIT_NODES, KEPT = (1, 8), 65, 8
CONV_SETS = 32  # enough that the histories of one request do not fit in the L2 cache

LAYERED = "conv_state", "x", "state", "k", "v", "g", "beta", "channel_g"


def _argument_sets(p: RecurrentParams) -> Iterable[Arguments]:
    """In a commit, every layer is a copy of the same one, in memory of its own."""
    inputs = replace(p, layers=1).inputs(Rng(0)) | {"state_slots": np.arange(p.B, dtype=np.int32)}
    if "g" in inputs:  # away from 0 and 1, so that a baseline can be given them as projections
        g, beta = np.random.default_rng(0).uniform(0.01, 0.99, (2, *inputs["g"].shape))
        inputs |= {"g": -np.square(g, dtype=np.float32), "beta": beta.astype(np.float32)}
    if not p.is_commit:
        trees = build(real_batch(0, p.B, p.N - 1))
        return cold_copies(inputs | {"parents": trees.parents, "num_nodes": trees.num_nodes})
    inputs["accepted_path"][...] = -1
    inputs["accepted_path"][:, :KEPT] = 9 * np.arange(KEPT)
    one = upload(inputs)
    return (
        one
        | {name: load_cupy().stack([one[name][0]] * p.layers) for name in LAYERED if name in one}
        for _ in range(max(1, CONV_SETS // p.B) if p.op == "commit_conv" else 1)
    )


def _first_request(arrays: Arrays) -> Arrays:
    return {name: a[:1] if a.ndim and name != "weight" else a for name, a in arrays.items()}


def _last_layer(arrays: Arrays) -> Arrays:
    return {name: a[-1:] if name in LAYERED else a for name, a in arrays.items()}


def _bytes_moved(p: RecurrentParams) -> int:
    heads = p.H * p.group
    if p.op.endswith("conv"):
        state, node, shared = 2 * p.C * (p.T - 1), 4 * p.C, 2 * p.C * p.T
    else:
        state, shared = (2 if p.state_bfloat16 else 4) * heads * p.CK * p.CV, 0
        node = 4 * (p.H * p.CK + heads * p.CV + heads * p.CK * bool(p.channel_g))
    return 2 * p.layers * p.B * state if p.is_commit else p.B * (state + p.N * node) + shared


def workload(op: str, batch: int, nodes: int, layer: str = "", **changes: Any) -> Workload:
    p = RecurrentParams(op, N=nodes, spare=0, C=CHANNELS, T=TAPS, H=KEY_HEADS, layers=LAYERS)
    p = replace(p, group=HEADS // KEY_HEADS, CK=HEAD_SIZE, CV=HEAD_SIZE)
    p = replace(p, **OTHER_LAYERS.get(layer, changes))
    p = p.listing(*[KEPT if p.is_commit else nodes] * batch)
    sizes = {"layers": p.layers, "nodes": nodes, "kept": KEPT} if p.is_commit else {"nodes": nodes}
    shape: dict[str, int | str] = {"batch": batch, **sizes, **({"layer": layer} if layer else {})}
    sample = _last_layer if p.is_commit else _first_request
    return Workload(
        op, shape, partial(_argument_sets, p), bytes_moved=_bytes_moved(p), sample=sample
    )


WORKLOADS = [
    *(workload("verify_conv", *shape) for shape in CONV_SHAPES),
    *(workload("verify_delta_rule", *shape) for shape in DELTA_SHAPES),
    workload("verify_delta_rule", 1, 161, "32 heads"),
    workload("verify_delta_rule", 1, 257, "32 heads"),
    workload("verify_delta_rule", 4, 41, "Kimi Linear"),
    workload("verify_delta_rule", 4, 41, "OLMo Hybrid"),
    workload("verify_delta_rule", 8, 33, "bfloat16 state"),
    *(
        workload(op, batch, COMMIT_NODES)
        for op in ("commit_conv", "commit_delta_rule")
        for batch in COMMIT_BATCHES
    ),
    workload("commit_delta_rule", 8, COMMIT_NODES, "bfloat16 state"),
]
