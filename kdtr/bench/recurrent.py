"""Workloads of the recurrent ops: Qwen3.5-27B's layers in bfloat16, on real trees."""

from dataclasses import replace
from functools import partial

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
STATE_BYTES = 4 * HEADS * HEAD_SIZE**2
HISTORY_BYTES = 2 * CHANNELS * (TAPS - 1)
DELTA_NODE_BYTES = 2 * (CHANNELS + HEADS * HEAD_SIZE)

# Batches and nodes.
CONV_SHAPES = (1, 17), (1, 33), (1, 65), (8, 17), (8, 33), (32, 17), (32, 33)
DELTA_SHAPES = sorted({*CONV_SHAPES, (1, 129), (8, 65)})
COMMIT_BATCHES, COMMIT_NODES, KEPT = (1, 8), 65, 8
CONV_SETS = 32  # enough that the histories of one request do not fit in the L2 cache

LAYERED = "conv_state", "x", "state", "k", "v", "g", "beta"


def _argument_sets(p: RecurrentParams) -> list[Arguments]:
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
    return [
        one | {name: load_cupy().stack([one[name][0]] * LAYERS) for name in LAYERED if name in one}
        for _ in range(max(1, CONV_SETS // p.B) if p.op == "commit_conv" else 1)
    ]


def _first_request(arrays: Arrays) -> Arrays:
    return {name: a[:1] if a.ndim and name != "weight" else a for name, a in arrays.items()}


def _last_layer(arrays: Arrays) -> Arrays:
    return {name: a[-1:] if name in LAYERED else a for name, a in arrays.items()}


def _workload(op: str, batch: int, nodes: int, bytes_moved: int) -> Workload:
    p = RecurrentParams(op, N=nodes, spare=0, C=CHANNELS, T=TAPS, H=KEY_HEADS, layers=LAYERS)
    p = replace(p, group=HEADS // KEY_HEADS, CK=HEAD_SIZE, CV=HEAD_SIZE)
    make = partial(_argument_sets, p.listing(*[KEPT if p.is_commit else nodes] * batch))
    shape = {"layers": LAYERS, "nodes": nodes, "kept": KEPT} if p.is_commit else {"nodes": nodes}
    sample = _last_layer if p.is_commit else _first_request
    return Workload(op, {"batch": batch, **shape}, make, bytes_moved=bytes_moved, sample=sample)


WORKLOADS = [
    *(
        _workload("verify_conv", b, n, b * (HISTORY_BYTES + 4 * n * CHANNELS) + 2 * CHANNELS * TAPS)
        for b, n in CONV_SHAPES
    ),
    *(
        _workload("verify_delta_rule", b, n, b * (STATE_BYTES + n * DELTA_NODE_BYTES))
        for b, n in DELTA_SHAPES
    ),
    *(
        _workload(op, batch, COMMIT_NODES, 2 * LAYERS * batch * size)
        for op, size in (("commit_conv", HISTORY_BYTES), ("commit_delta_rule", STATE_BYTES))
        for batch in COMMIT_BATCHES
    ),
]
