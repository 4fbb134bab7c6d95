"""The workload of `kv_compact`: K and V of 36 layers as separate bfloat16 tensors."""

import numpy as np

from kdtr.bench.data import normal
from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.gpu.runtime.device import load_cupy

TENSORS, HEADS, HEAD_SIZE = 72, 8, 128
NODES, KEPT = 65, 8
PAGES, PAGE_SIZE = 2, 64
ARGUMENT_SETS = 48  # enough that the rows they move do not fit in the L2 cache


def _argument_sets() -> list[Arguments]:
    cache = normal((TENSORS, PAGES, PAGE_SIZE, HEADS, HEAD_SIZE), 0)
    path = np.full((1, NODES), -1, np.int32)
    path[0, :KEPT] = 9 * np.arange(KEPT)
    rest = {
        "page_table": np.arange(PAGES, dtype=np.int32)[None, ::-1],
        "prefix_len": np.array([60], np.int32),
        "accepted_path": path,
        "commit_len": np.array([KEPT], np.int32),
    }
    tensors = list(map(load_cupy().asarray, cache))
    return [
        {"cache": [each.copy() for each in tensors], **upload(rest)} for _ in range(ARGUMENT_SETS)
    ]


WORKLOADS = [
    Workload(
        "kv_compact",
        {"tensors": TENSORS, "heads": HEADS, "head size": HEAD_SIZE, "nodes": NODES, "kept": KEPT},
        _argument_sets,
        bytes_moved=2 * 2 * TENSORS * (KEPT - 1) * HEADS * HEAD_SIZE,
    )
]
