"""Torch's side of a comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdtr.bench.timing import Timer, repeated, replay_microseconds
from kdtr.bench.workload import Arguments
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


def torch_timer(calls: Sequence[Callable[[], object]], least: int = 0) -> Timer:
    """Times a call in a torch graph, as `graph_timer` does kdtr's own kernels."""
    for call in calls:
        call()
    calls = repeated(calls, least)
    graph = _graph(calls)
    return lambda: replay_microseconds(graph.replay, 1) / len(calls)


def trial_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """A quick, rough time, by which to choose among a peer's settings."""
    calls = list(calls) * -(-TRIAL_CALLS // len(calls))
    return replay_microseconds(_graph(calls).replay, TRIAL_REPLAYS) / len(calls)
