"""Workloads of the recurrent ops: Qwen3.5-27B's layers in bfloat16, on real trees."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.tree import real_batch
from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.tree.inputs.steps import build
from kdtr.gpu.runtime.device import load_cupy

KEY_HEADS, HEADS, HEAD_SIZE, TAPS, LAYERS = 16, 48, 128, 4, 48
CHANNELS = (2 * KEY_HEADS + HEADS) * HEAD_SIZE
STATE_BYTES = 4 * HEADS * HEAD_SIZE**2
HISTORY_BYTES = 2 * CHANNELS * (TAPS - 1)

# Batches and nodes.
CONV_SHAPES = (1, 17), (1, 33), (1, 65), (8, 17), (8, 33), (32, 17), (32, 33)
DELTA_SHAPES = sorted({*CONV_SHAPES, (1, 129), (8, 65)})
COMMIT_BATCHES, COMMIT_NODES, KEPT = (1, 8), 65, 8
CONV_COMMIT_SETS = 32  # enough that the histories of one request do not fit in the L2 cache

LAYERED = "conv_state", "x", "state", "k", "v", "g", "beta"


def _trees(batch: int, nodes: int) -> Arrays:
    trees = build(real_batch(0, batch, nodes - 1))
    slots = np.arange(batch, dtype=np.int32)
    return {"state_slots": slots, "parents": trees.parents, "num_nodes": trees.num_nodes}


def _conv(batch: int, nodes: int) -> Arrays:
    return {
        "x": normal((batch, nodes, CHANNELS), 0),
        "weight": normal((CHANNELS, TAPS), 1),
        "conv_state": normal((batch, CHANNELS, TAPS - 1), 2),
        **_trees(batch, nodes),
    }


def _delta(batch: int, nodes: int) -> Arrays:
    g, beta = np.random.default_rng(0).uniform(0.01, 0.99, (2, batch, nodes, HEADS))
    return {
        "q": normal((batch, nodes, KEY_HEADS, HEAD_SIZE), 0),
        "k": normal((batch, nodes, KEY_HEADS, HEAD_SIZE), 1),
        "v": normal((batch, nodes, HEADS, HEAD_SIZE), 2),
        "g": -np.square(g, dtype=np.float32),
        "beta": beta.astype(np.float32),
        "state": normal((batch, HEADS, HEAD_SIZE, HEAD_SIZE), 0) / np.float32(3),
        **_trees(batch, nodes),
        "scale": np.array(HEAD_SIZE**-0.5, np.float32),
    }


def _verifies(layer: Callable[[int, int], Arrays], batch: int, nodes: int) -> list[Arguments]:
    return cold_copies(layer(batch, nodes))


def _commits(layer: Callable[[int, int], Arrays], batch: int, sets: int) -> list[Arguments]:
    """Every layer is a copy of the same one, in memory of its own."""
    one = upload(layer(batch, COMMIT_NODES))
    path = np.full((batch, COMMIT_NODES), -1, np.int32)
    path[:, :KEPT] = 9 * np.arange(KEPT)
    rest = upload({"accepted_path": path, "commit_len": np.full(batch, KEPT, np.int32)})
    return [
        {name: load_cupy().stack([one[name]] * LAYERS) for name in LAYERED if name in one}
        | {"state_slots": one["state_slots"], **rest}
        for _ in range(sets)
    ]


def _first_request(arrays: Arrays) -> Arrays:
    return {name: a[:1] if a.ndim and name != "weight" else a for name, a in arrays.items()}


def _last_layer(arrays: Arrays) -> Arrays:
    return {name: a[-1:] if name in LAYERED else a for name, a in arrays.items()}


def _commit_shape(batch: int) -> dict[str, int]:
    return {"batch": batch, "layers": LAYERS, "nodes": COMMIT_NODES, "kept": KEPT}


WORKLOADS = [
    *(
        Workload(
            "verify_conv",
            {"batch": batch, "nodes": nodes},
            partial(_verifies, _conv, batch, nodes),
            bytes_moved=batch * (HISTORY_BYTES + 4 * nodes * CHANNELS) + 2 * CHANNELS * TAPS,
            sample=_first_request,
        )
        for batch, nodes in CONV_SHAPES
    ),
    *(
        Workload(
            "verify_delta_rule",
            {"batch": batch, "nodes": nodes},
            partial(_verifies, _delta, batch, nodes),
            bytes_moved=batch * (STATE_BYTES + 2 * nodes * (CHANNELS + HEADS * HEAD_SIZE)),
            sample=_first_request,
        )
        for batch, nodes in DELTA_SHAPES
    ),
    *(
        Workload(
            op,
            _commit_shape(batch),
            partial(_commits, layer, batch, max(1, sets // batch)),
            bytes_moved=2 * LAYERS * batch * size,
            sample=_last_layer,
        )
        for op, layer, size, sets in (
            ("commit_conv", _conv, HISTORY_BYTES, CONV_COMMIT_SETS),
            ("commit_delta_rule", _delta, STATE_BYTES, 1),
        )
        for batch in COMMIT_BATCHES
    ),
]
