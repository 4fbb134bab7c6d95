"""The references and the kernels behind one interface, on torch tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import torch
from numpy.typing import NDArray
from torch import Tensor

from kdtr import gpu, reference
from kdtr.errors import InputError
from kdtr.gpu.runtime.device import load_cupy
from kdtr.results import Commit, Draft


def to_numpy(value: Any) -> Any:
    """A tensor as an array, which shares its memory if that is the host's. Others pass through."""
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return value.cpu().numpy()


def _to_torch(array: NDArray[Any]) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.view("int32") if array.dtype == "uint32" else array)


def _reference(op: str, **arguments: Any) -> dict[str, Tensor]:
    result = getattr(reference, op)(**{name: to_numpy(each) for name, each in arguments.items()})
    return {name: _to_torch(each) for name, each in vars(result).items()}


class ReferenceStep:
    """What `kdtr.gpu.DecodeStep` does, by the references."""

    def __init__(
        self,
        cache: list[Tensor],
        page_table: Tensor,
        prefix_len: Tensor,
        root_token: Tensor,
        *,
        depth: int,
        budget: int,
        vocabulary: int,
        stop_tokens: Tensor | None,
        max_commit: Tensor,
        temperature: Tensor | None,
        uniform: Tensor | None,
    ) -> None:
        self._cache, self._page_table = [to_numpy(each) for each in cache], page_table
        self._prefix_len, self._root_token = prefix_len, root_token
        self._budget, self._width = budget, min(budget, vocabulary)
        self._limits = {"stop_tokens": stop_tokens, "max_commit": max_commit}
        self._sampling = {"temperature": temperature, "uniform": uniform}
        self._max_commit = max_commit
        self._tree: dict[str, Tensor] = {}

    def draft(self, draft_logits: Tensor) -> Draft[Tensor]:
        table = _reference("draft_topk", logits=draft_logits, k=self._width)
        self._tree = tree = _reference(
            "tree_build", **table, root_token=self._root_token, budget=self._budget, pad_token=0
        )
        active = self._max_commit > 0
        tree["num_nodes"] *= active
        positions = (self._prefix_len[:, None] + tree["depths"]) * active[:, None]
        return Draft(**table, **tree, positions=positions)

    def commit(self, target_logits: Tensor) -> Commit[Tensor]:
        tree = {n: self._tree[n] for n in ("tokens", "next_token", "next_sibling", "num_nodes")}
        pick = _reference(
            "target_pick", logits=target_logits, num_nodes=tree["num_nodes"], **self._sampling
        )
        walk = _reference("tree_accept", **tree, **pick, **self._limits)
        lengths = walk["commit_len"]
        moves = self._page_table, self._prefix_len, walk["accepted_path"], lengths
        reference.kv_compact(self._cache, *map(to_numpy, moves))
        self._prefix_len += lengths
        grown = lengths > 0
        self._root_token[grown] = walk["proposed"][grown, lengths[grown] - 1]
        return Commit(**pick, **walk, prefix_len=self._prefix_len, root_token=self._root_token)


def _reference_attention(op: str, arguments: Mapping[str, Any]) -> Tensor:
    return _reference(op, **arguments)["output"]


def _kernel_attention(op: str, arguments: Mapping[str, Any]) -> Tensor:
    q = arguments["q"]
    output = q.new_empty((*q.shape[:3], arguments.get("v_dim", q.shape[3])))
    getattr(gpu, op)(**arguments, out={"output": output})
    return output


class Backend(NamedTuple):
    attention: Callable[[str, Mapping[str, Any]], Tensor]  # from an op's name and its arguments
    step: Callable[..., gpu.DecodeStep | ReferenceStep]


REFERENCES = Backend(_reference_attention, ReferenceStep)
KERNELS = Backend(_kernel_attention, gpu.DecodeStep)


def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return REFERENCES
    if device.type != "cuda":
        raise InputError(f"the model must be on the CPU or a CUDA device, not on {device}")
    load_cupy()
    return KERNELS
