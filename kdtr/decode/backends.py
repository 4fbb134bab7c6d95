"""The references and the kernels behind one interface, on torch tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kdtr import gpu
from kdtr import torch as operators
from kdtr.errors import InputError
from kdtr.gpu.runtime.device import load_cupy
from kdtr.reference.step import ReferenceStep
from kdtr.spec.values import HostArray, to_numpy


def _shared(name: str, value: Any) -> Any:
    """`value` with numpy arrays in place of tensors, over the same memory."""
    if isinstance(value, list):
        return [_shared(name, each) for each in value]
    return to_numpy(name, value) if isinstance(value, Tensor) else value


def _tensor(array: HostArray) -> Tensor:
    return torch.from_numpy(array.view("int32") if array.dtype == "uint32" else array)


def _tensors(result: Any) -> Any:
    return replace(result, **{n: _tensor(a) for n, a in vars(result).items() if a is not None})


class HostStep:
    """`ReferenceStep` on CPU tensors."""

    def __init__(self, **arguments: Any) -> None:
        self._step = ReferenceStep(**{n: _shared(n, each) for n, each in arguments.items()})

    def draft(self, draft_logits: Tensor | None = None) -> Any:
        return _tensors(self._step.draft(_shared("draft_logits", draft_logits)))

    def commit(self, target_logits: Tensor) -> Any:
        return _tensors(self._step.commit(_shared("target_logits", target_logits)))


def step_type(device: torch.device) -> Callable[..., gpu.DecodeStep | HostStep]:
    if device.type == "cpu":
        return HostStep
    if device.type != "cuda":
        raise InputError(f"the model must be on the CPU or a CUDA device, not on {device}")
    load_cupy()
    return gpu.DecodeStep


def run(op: str, arguments: Mapping[str, Any]) -> Any:
    return getattr(operators, op)(**arguments)
