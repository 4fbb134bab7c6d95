"""Workloads of the ops that read logits: bfloat16 and normal, over Qwen3's vocabulary."""

from functools import partial

import numpy as np

from kdtr.bench.data import cold_copies, normal
from kdtr.bench.workload import Arguments, Workload
from kdtr.fixtures.op import Arrays

VOCABULARY = 151_936
BATCHES = (1, 8, 64)
DEPTH, WIDTH, NODES = 15, 64, 65
SAMPLED_ROWS = 4


def _topk_argument_sets(batch: int) -> list[Arguments]:
    logits = normal((batch, DEPTH, VOCABULARY), 0)
    return cold_copies({"logits": logits, "k": np.array(WIDTH, np.int32)})


def _pick_argument_sets(batch: int) -> list[Arguments]:
    return cold_copies({"logits": normal((batch, NODES, VOCABULARY), 0)})


def _sample(arrays: Arrays) -> Arrays:
    return {k: value[-1:, -SAMPLED_ROWS:] if value.ndim else value for k, value in arrays.items()}


WORKLOADS = [
    Workload(
        op,
        {"batch": batch, "rows": rows, "vocabulary": VOCABULARY, **more},
        partial(argument_sets, batch),
        bytes_moved=2 * batch * rows * VOCABULARY,
        sample=_sample,
    )
    for op, rows, argument_sets, more in (
        ("draft_topk", DEPTH, _topk_argument_sets, {"k": WIDTH}),
        ("target_pick", NODES, _pick_argument_sets, {}),
    )
    for batch in BATCHES
]
