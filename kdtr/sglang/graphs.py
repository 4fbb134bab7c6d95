"""A step's stages for one batch size and tree size: run as they are, or replayed from graphs."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import set_graph_pool_id
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from torch import Tensor

from kdtr.sglang.step import Drafted, Finished, Requests, Sampling, Step, Verified

Result = TypeVar("Result")


class Stages:
    def __init__(self, step: Step, requests: Requests, sampling: Sampling, nodes: int) -> None:
        self.step, self.requests, self.sampling, self.nodes = step, requests, sampling, nodes

    def _run(self, name: str, stage: Callable[..., Result], *arguments: Any) -> Result:
        return stage(*arguments)

    def draft(self) -> Drafted:
        return self._run("draft", self.step.draft, self.requests, self.nodes)

    def verify(self, drafted: Drafted) -> Verified:
        return self._run("verify", self.step.verify, self.requests, drafted)

    def finish(self, drafted: Drafted, verified: Verified, greedy: bool) -> Finished:
        name, sampling = ("greedy", None) if greedy else ("sampled", self.sampling)
        return self._run(name, self.step.finish, self.requests, drafted, verified, sampling)

    def run_all(self, *greedy: bool) -> None:
        verified = self.verify(drafted := self.draft())
        for each in greedy:
            self.finish(drafted, verified, each)


def _unowned(value: Any) -> Any:
    """A stage's result, with tensors that keep no memory from the graphs' pool."""
    if value is None:
        return None
    if isinstance(value, list):
        return [*map(_unowned, value)]
    if isinstance(value, tuple):
        return type(value)(*map(_unowned, value))
    if not isinstance(value, Tensor):
        return dataclasses.replace(value, **{n: _unowned(each) for n, each in vars(value).items()})
    storage = value.untyped_storage()
    memory = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1"}
    as_bytes = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__=memory | {"version": 2}), device=value.device
    )
    layout = value.shape, value.stride(), value.storage_offset()
    return as_bytes.view(value.dtype).as_strided(*layout)


class GraphStages(Stages):
    """The graphs of all sizes share one pool. So a stage's result lasts until another size runs,
    and the pool is only as large as the largest step needs."""

    def capture(self, pool: Any, stream: Any) -> None:
        self._graphs: dict[str, tuple[Any, Any]] = {}
        self._pool = None
        set_graph_pool_id(pool)
        with torch.inference_mode(), model_capture_mode(), graph_capture(stream=stream):
            self.run_all(True, False)  # compiles the kernels
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a capture can neither use nor free what that run left cached
            self._pool = pool
            self.run_all(True, False)

    def _run(self, name: str, stage: Callable[..., Result], *arguments: Any) -> Result:
        if name in self._graphs:
            graph, result = self._graphs[name]
            graph.replay()
        elif self._pool is None:
            result = stage(*arguments)
        else:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)
            result = stage(*arguments)
            graph.capture_end()
            self._graphs[name] = graph, _unowned(result)
        return result
