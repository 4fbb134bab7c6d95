"""The references and the kernels behind one interface, on torch tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kdtr import gpu
from kdtr import torch as operators
from kdtr.errors import InputError
from kdtr.gpu.runtime.device import load_cupy
from kdtr.reference.step import ReferenceStep
from kdtr.results import Commit, Draft
from kdtr.spec.values import HostArray, to_numpy


def _to_torch(array: HostArray) -> Tensor:
    return torch.from_numpy(array.view("int32") if array.dtype == "uint32" else array)


def _shared(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` with numpy arrays in place of tensors, over the same memory."""

    def share(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [share(name, each) for each in value]
        return to_numpy(name, value) if isinstance(value, Tensor) else value

    return {name: share(name, value) for name, value in arguments.items()}


def _tensors(result: Any) -> dict[str, Tensor]:
    return {name: each if each is None else _to_torch(each) for name, each in vars(result).items()}


class HostStep:
    """`ReferenceStep` on CPU tensors."""

    def __init__(self, **arguments: Any) -> None:
        self._step = ReferenceStep(**_shared(arguments))

    def draft(self, draft_logits: Tensor | None = None) -> Draft[Tensor]:
        return Draft(**_tensors(self._step.draft(**_shared({"draft_logits": draft_logits}))))

    def commit(self, target_logits: Tensor) -> Commit[Tensor]:
        return Commit(**_tensors(self._step.commit(to_numpy("target_logits", target_logits))))


def step_type(device: torch.device) -> Callable[..., gpu.DecodeStep | HostStep]:
    if device.type == "cpu":
        return HostStep
    if device.type != "cuda":
        raise InputError(f"the model must be on the CPU or a CUDA device, not on {device}")
    load_cupy()
    return gpu.DecodeStep


def run(op: str, arguments: Mapping[str, Any]) -> Any:
    return getattr(operators, op)(**arguments)
