"""Replays a step from a CUDA graph, and reads its results back while the next one runs."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class StepGraph(Generic[Result]):
    """The first step runs as it is, which compiles its kernels. The second is captured."""

    def __init__(self, device: torch.device, wanted: bool) -> None:
        self._device, self._wanted = device, wanted and device.type == "cuda"
        self._warm = False
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    @property
    def captured(self) -> bool:
        return self._captured is not None

    def run(self, step: Callable[[], Result]) -> Result:
        """`step` must be the same each time, and change nothing on the host."""
        if self._wanted and self._warm:
            self._wanted = False
            self._capture(step)
        self._warm = True
        if self._captured is None:
            return step()
        graph, result = self._captured
        graph.replay()
        return result

    def _capture(self, step: Callable[[], Result]) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.device(self._device), capturing, _refusing_to_synchronize():
                result = step()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            not_captured(f"the models, so every step launches its kernels one by one ({cause})")
        else:
            self._captured = graph, result


def not_captured(what: str) -> None:
    message = f"kdtr.decode's CUDA graph cannot hold {what}. Pass graph=False for no graph."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Makes torch raise before it synchronises. CUDA's own refusal leaves torch mid-capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it says that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Readback:
    """A copy to the host. Waiting for it does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Any:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()


def upload(source: Tensor, destination: Tensor) -> None:
    """A copy from the host that does not wait for the GPU."""
    destination.copy_(source.pin_memory() if destination.is_cuda else source, non_blocking=True)
