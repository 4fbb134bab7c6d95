"""The workload of `kv_compact`: K and V of 36 layers as separate bfloat16 tensors."""

from kdtr.bench.workload import Arguments, Workload, upload
from kdtr.fixtures.cache.params import Request, listed
from kdtr.fixtures.rng import Rng

TENSORS, HEADS, HEAD_SIZE = 72, 8, 128
NODES, KEPT, PAGE_SIZE = 65, 8, 64
PATH = tuple(range(0, 9 * KEPT, 9))
ARGUMENT_SETS = 48  # enough that the rows they move do not fit in the L2 cache


def _argument_sets() -> list[Arguments]:
    params = listed([Request(60, PATH)], NODES, PAGE_SIZE, (HEADS, HEAD_SIZE), TENSORS)
    inputs = params.inputs(Rng(0))
    tensors = upload({"cache": inputs.pop("cache")})["cache"]
    return [
        {"cache": [each.copy() for each in tensors], **upload(inputs)} for _ in range(ARGUMENT_SETS)
    ]


WORKLOADS = [
    Workload(
        "kv_compact",
        {"tensors": TENSORS, "heads": HEADS, "head size": HEAD_SIZE, "nodes": NODES, "kept": KEPT},
        _argument_sets,
        bytes_moved=2 * 2 * TENSORS * (KEPT - 1) * HEADS * HEAD_SIZE,
    )
]
