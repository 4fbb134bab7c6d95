"""Torch's side of a comparison, and the GPU's peak bandwidth and FLOP rate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdtr.bench.timing import repeated, replay_microseconds
from kdtr.bench.workload import Arguments, Workload
from kdtr.gpu.runtime.device import load_cupy

TRIAL_CALLS, TRIAL_REPLAYS = 4, 3


def tensors(arguments: Arguments) -> dict[str, Any]:
    """The same memory, as torch tensors. Masks become int32."""

    def tensor(array: Any) -> Any:
        if isinstance(array, list):
            return list(map(tensor, array))
        if not isinstance(array, load_cupy().ndarray):
            return array
        dtype = torch.int32 if array.dtype.name == "uint32" else getattr(torch, array.dtype.name)
        return torch.from_dlpack(array.view("uint8")).view(dtype)

    return {name: tensor(value) for name, value in arguments.items()}


def _graph(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def torch_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call in a torch graph, measured as kdtr's own kernels are."""
    for call in calls:
        call()
    calls = repeated(calls)
    return replay_microseconds(_graph(calls).replay) / len(calls)


def trial_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """A quick, rough time, by which to choose among a peer's settings."""
    calls = list(calls) * -(-TRIAL_CALLS // len(calls))
    return replay_microseconds(_graph(calls).replay, TRIAL_REPLAYS) / len(calls)


@functools.cache
def ceilings() -> dict[str, float]:
    """Bytes per microsecond of a large copy, and FLOPs per microsecond of a bfloat16 GEMM."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    size = 8192
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    return {
        "bytes": 2 * source.nbytes / replay_microseconds(lambda: target.copy_(source)),
        "operations": 2 * size**3 / replay_microseconds(lambda: left @ right),
    }


def floor_microseconds(workload: Workload) -> float:
    rates = ceilings()
    return max(workload.bytes_moved / rates["bytes"], workload.operations / rates["operations"])
