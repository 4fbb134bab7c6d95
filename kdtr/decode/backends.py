"""The references and the kernels behind one interface, on torch tensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import torch
from torch import Tensor

from kdtr import gpu, reference
from kdtr.errors import InputError
from kdtr.gpu.runtime.device import load_cupy
from kdtr.reference.step import ReferenceStep
from kdtr.results import Attention, Commit, Draft
from kdtr.spec.values import HostArray, to_numpy


def _to_torch(array: HostArray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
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


def _reference_output(op: str, arguments: Mapping[str, Any]) -> Tensor:
    return _to_torch(getattr(reference, op)(**_shared(arguments)).output)


def _reference_attention(op: str, arguments: Mapping[str, Any]) -> Attention[Tensor]:
    return Attention(**_tensors(getattr(reference, op)(**_shared(arguments))))


_workspace_size = functools.cache(gpu.attention_workspace_size)


def _kernel_attention(op: str, arguments: Mapping[str, Any]) -> Attention[Tensor]:
    """All buffers are torch's, which frees them with the graph that they were captured in."""
    q = arguments["q"]
    rows, v_dim = q.shape[:3], arguments.get("v_dim", q.shape[3])
    out = Attention(q.new_empty((*rows, v_dim)), q.new_empty(rows, dtype=torch.float32))
    workspace = q.new_empty(_workspace_size(v_dim, q.device.index), dtype=torch.uint8)
    getattr(gpu, op)(**arguments, out=out, workspace=workspace)
    return out


def _reference_commit(op: str, arguments: Mapping[str, Any]) -> None:
    getattr(reference, op)(**_shared(arguments))


def _kernel_recurrent(op: str, arguments: Mapping[str, Any]) -> Tensor:
    like = arguments["x" if op == "verify_conv" else "v"]
    output = like.new_empty(like.shape)
    getattr(gpu, op)(**arguments, out={"output": output})
    return output


def _kernel_commit(op: str, arguments: Mapping[str, Any]) -> None:
    getattr(gpu, op)(**arguments)


class Backend(NamedTuple):
    """The first three take an op's name and its arguments."""

    attention: Callable[[str, Mapping[str, Any]], Attention[Tensor]]
    recurrent: Callable[[str, Mapping[str, Any]], Tensor]
    commit: Callable[[str, Mapping[str, Any]], None]  # of recurrent states, outside a step
    step: Callable[..., gpu.DecodeStep | HostStep]


REFERENCES = Backend(_reference_attention, _reference_output, _reference_commit, HostStep)
KERNELS = Backend(_kernel_attention, _kernel_recurrent, _kernel_commit, gpu.DecodeStep)


def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return REFERENCES
    if device.type != "cuda":
        raise InputError(f"the model must be on the CPU or a CUDA device, not on {device}")
    load_cupy()
    return KERNELS
